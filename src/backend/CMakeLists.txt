# One object for each instruction set, each with its own flags.
add_library(kbit_kernels OBJECT cpu/isa/emulations.cpp)
target_link_libraries(kbit_kernels PRIVATE kbit_settings)
set_target_properties(kbit_kernels PROPERTIES UNITY_BUILD OFF)
set_source_files_properties(cpu/isa/emulations.cpp PROPERTIES COMPILE_OPTIONS -O1)
function(kbit_isa name)
  target_sources(kbit_kernels PRIVATE cpu/isa/${name}.cpp)
  set_source_files_properties(cpu/isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "-O2;${ARGN}")
endfunction()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # GCC 12's own AVX-512 headers trip its warnings about uninitialized values.
  set(avx2_flags -mavx2 -mfma -mf16c -Wno-ignored-attributes)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl
    -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  kbit_isa(avx2 ${avx2_flags})
  kbit_isa(avx_vnni ${avx2_flags} -mavxvnni)
  kbit_isa(avx512 ${avx512_flags})
  kbit_isa(avx512_vnni ${avx512_flags} -mavx512vnni)
  kbit_isa(avx512_bf16 ${avx512_flags} -mavx512vnni -mavx512bf16)
  kbit_isa(amx ${avx512_flags} -mavx512vnni -mamx-tile -mamx-int8)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # GCC's scheduling before register allocation spills the tiles.
  set(neon_flags -Wno-psabi $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  kbit_isa(neon_dot ${neon_flags} -march=armv8.2-a+dotprod)
  kbit_isa(neon_i8mm ${neon_flags} -march=armv8.2-a+dotprod+i8mm)
endif()

kbit_library(backend EXCLUDE cpu/isa cuda/module PUBLIC kbit_quant PRIVATE ${CMAKE_DL_LIBS})
target_sources(kbit_backend PRIVATE $<TARGET_OBJECTS:kbit_kernels>)

add_subdirectory(cuda)
