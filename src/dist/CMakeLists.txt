kbit_library(dist EXCLUDE loopback mpi PUBLIC kbit_backend)

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(MPI_CXX_FOUND)
  kbit_module(mpi mpi/module.cpp)
  target_link_libraries(kbit_mpi PRIVATE MPI::MPI_CXX ${CMAKE_DL_LIBS})
  # Open MPI 4's C++ library is unused, and would keep the module from loading with version 5.
  target_link_options(kbit_mpi PRIVATE LINKER:--as-needed)
  target_compile_definitions(kbit_mpi PRIVATE KBIT_MPI_LAUNCHER="${MPIEXEC_EXECUTABLE}")
  # mpirun loads this one, so it must not need a sanitizer's runtime.
  kbit_module(loopback loopback/module.cpp)
  set_target_properties(kbit_loopback PROPERTIES LINK_LIBRARIES "")
  add_dependencies(kbit_mpi kbit_loopback)
endif()
