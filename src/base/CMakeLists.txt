kbit_library(base
  SOURCES cpu_features.cpp dtype.cpp error.cpp files.cpp json.cpp log.cpp machine.cpp pages.cpp
          progress.cpp runtime.cpp strings.cpp thread_pool.cpp utf8.cpp repeated_pages.cpp
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads)
target_compile_definitions(kbit_base PRIVATE KBIT_VERSION="${PROJECT_VERSION}")
