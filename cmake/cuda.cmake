# Finds nvcc, and chooses the GPUs to compile for. Without a usable nvcc, KBIT_CUDA ends up off.

if(KBIT_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(NOT KBIT_CUDA OR NOT CMAKE_CUDA_COMPILER)
  set(KBIT_CUDA OFF)
  return()
endif()

enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
  message(WARNING "nvcc is older than 12.8, so kbit is built without GPUs")
  set(KBIT_CUDA OFF)
  return()
endif()
# Before 3.25.2, CMake does not know that nvcc has C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)

if(NOT KBIT_CUDA_ARCHITECTURES)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE present ERROR_QUIET)
  string(REGEX MATCHALL "(^|\n)(7\\.5|[89]\\.[0-9]|[1-9][0-9]\\.[0-9])" present "${present}")
  string(REGEX REPLACE "[.\n]" "" KBIT_CUDA_ARCHITECTURES "${present}")
  list(REMOVE_DUPLICATES KBIT_CUDA_ARCHITECTURES)
endif()
if(NOT KBIT_CUDA_ARCHITECTURES)
  # The driver compiles this for any later card.
  set(KBIT_CUDA_ARCHITECTURES 80)
endif()
