# The modules that link to NVIDIA's libraries. The rest of this folder is part of kbit_backend.

file(GLOB kernels CONFIGURE_DEPENDS kernels/*.cu)
set(KBIT_CUDA_SOURCES ${kernels} ${CMAKE_CURRENT_SOURCE_DIR}/module/blas.cpp
  ${CMAKE_CURRENT_SOURCE_DIR}/module/runtime.cpp CACHE INTERNAL "")
if(NOT KBIT_CUDA)
  return()
endif()

find_package(CUDAToolkit REQUIRED)

kbit_module(cuda ${KBIT_CUDA_SOURCES})
set_target_properties(kbit_cuda PROPERTIES
  CUDA_ARCHITECTURES "${KBIT_CUDA_ARCHITECTURES}" CUDA_VISIBILITY_PRESET hidden UNITY_BUILD OFF)
target_include_directories(kbit_cuda PRIVATE kernels/hardware)
# A kernel that spills registers is slow.
target_compile_options(kbit_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:
  --expt-relaxed-constexpr -Xptxas=--warn-on-spills $<$<BOOL:${KBIT_WERROR}>:-Werror=all-warnings>>)
target_link_libraries(kbit_cuda PRIVATE CUDA::cudart_static CUDA::cublasLt)

# The kernel timeline of scripts/gpu/run. It is not installed.
if(TARGET CUDA::cupti)
  add_library(kbit_timeline MODULE module/timeline.cpp)
  target_link_libraries(kbit_timeline PRIVATE kbit_settings CUDA::cupti)
  add_dependencies(kbit_cuda kbit_timeline)
endif()

find_library(KBIT_NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR})
find_path(KBIT_NCCL_HEADERS nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(KBIT_NCCL_LIBRARY AND KBIT_NCCL_HEADERS)
  kbit_module(nccl module/nccl.cpp)
  target_include_directories(kbit_nccl SYSTEM PRIVATE ${KBIT_NCCL_HEADERS} ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(kbit_nccl PRIVATE ${KBIT_NCCL_LIBRARY})
  add_dependencies(kbit_cuda kbit_nccl)
endif()
