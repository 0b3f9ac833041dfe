kbit_library(base
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE ${CMAKE_DL_LIBS})
# The vectors of lanes.h never cross between instruction sets.
target_compile_options(kbit_base INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wno-psabi>)
target_compile_definitions(kbit_base PRIVATE KBIT_VERSION="${PROJECT_VERSION}")
