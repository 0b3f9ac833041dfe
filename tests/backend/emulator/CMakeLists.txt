# The emulated device: the CUDA and NCCL modules' own sources, over stand-ins for NVIDIA's headers.
find_package(Boost 1.74 REQUIRED COMPONENTS context)

# One translation unit for all kernels, so that they are compiled and linted as C++.
set(kernels ${KBIT_CUDA_SOURCES})
list(FILTER kernels INCLUDE REGEX "\\.cu$")
list(TRANSFORM kernels REPLACE "(.+)" "#include \"\\1\"\n")
string(JOIN "" kernels ${kernels})
file(CONFIGURE OUTPUT kernels.cpp CONTENT "${kernels}")
set(host ${KBIT_CUDA_SOURCES} ${PROJECT_SOURCE_DIR}/src/backend/cuda/module/nccl.cpp)
list(FILTER host INCLUDE REGEX "\\.cpp$")

kbit_module(cuda_emulated ${host} ${CMAKE_CURRENT_BINARY_DIR}/kernels.cpp
  blas.cpp blocks.cpp card.cpp instructions.cpp nccl.cpp runtime.cpp)
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/kernels.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS "-O1;-fno-strict-aliasing")
set_target_properties(kbit_cuda_emulated PROPERTIES
  OUTPUT_NAME kbit_cuda LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/emulated)
add_custom_command(TARGET kbit_cuda_emulated POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E create_symlink libkbit_cuda.so libkbit_nccl.so
  COMMAND ${CMAKE_COMMAND} -E create_symlink ../../lib/libkbit_mpi.so libkbit_mpi.so
  COMMAND ${CMAKE_COMMAND} -E create_symlink ../../lib/libkbit_loopback.so libkbit_loopback.so
  WORKING_DIRECTORY ${PROJECT_BINARY_DIR}/tests/emulated)
add_dependencies(unit_tests kbit_cuda_emulated)
target_include_directories(kbit_cuda_emulated PRIVATE include ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(kbit_cuda_emulated PRIVATE kbit_base Boost::context)
target_link_options(kbit_cuda_emulated PRIVATE -Wl,--exclude-libs,ALL)
