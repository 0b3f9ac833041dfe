kbit_library(base
  SOURCES byte_size.cpp cpu_features.cpp dtype.cpp error.cpp files.cpp installation.cpp json.cpp json_numbers.cpp
          log.cpp machine.cpp modules.cpp pages.cpp process.cpp progress.cpp repeated_pages.cpp
          request_memory.cpp runtime.cpp strings.cpp thread_pool.cpp utf8.cpp
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE ${CMAKE_DL_LIBS})
# The vectors of lanes.h never cross between instruction sets.
target_compile_options(kbit_base INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wno-psabi>)
target_compile_definitions(kbit_base PRIVATE KBIT_VERSION="${PROJECT_VERSION}")
