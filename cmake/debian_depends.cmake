# Read by CPack. The package depends on the program's libraries, but not on its modules': kbit runs
# without MPI and CUDA.

set(folder ${CPACK_PACKAGE_DIRECTORY}/_CPack_Packages/depends)
file(WRITE ${folder}/debian/control "")
execute_process(COMMAND dpkg-shlibdeps -O ${CPACK_KBIT_PROGRAM} WORKING_DIRECTORY ${folder}
  OUTPUT_VARIABLE depends OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_VARIABLE complaint
  RESULT_VARIABLE status)
if(NOT status EQUAL 0)
  message(FATAL_ERROR "dpkg-shlibdeps, from the package dpkg-dev, failed: ${status} ${complaint}")
endif()
string(REPLACE "shlibs:Depends=" "" CPACK_DEBIAN_PACKAGE_DEPENDS "${depends}")
