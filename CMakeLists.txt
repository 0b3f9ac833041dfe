cmake_minimum_required(VERSION 3.22)
project(kbit VERSION 0.1.0 LANGUAGES CXX)

option(KBIT_BUILD_TESTS "Build the unit tests" OFF)
option(KBIT_WERROR "Treat compiler warnings as errors" OFF)
set(KBIT_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

include(cmake/targets.cmake)

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)

# A folder may use only those before it.
set(KBIT_FOLDERS base formats quant text backend dist ops nn model engine train api cli)
foreach(folder IN LISTS KBIT_FOLDERS)
  if(EXISTS ${PROJECT_SOURCE_DIR}/src/${folder}/CMakeLists.txt)
    add_subdirectory(src/${folder})
  endif()
endforeach()

if(KBIT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
