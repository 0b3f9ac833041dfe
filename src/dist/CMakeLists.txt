kbit_library(dist EXCLUDE mpi PUBLIC kbit_backend)

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(MPI_CXX_FOUND)
  kbit_module(mpi mpi/module.cpp)
  target_link_libraries(kbit_mpi PRIVATE MPI::MPI_CXX)
  target_compile_definitions(kbit_mpi PRIVATE KBIT_MPI_LAUNCHER="${MPIEXEC_EXECUTABLE}")
endif()
