# What `cmake --install` and CPack put where. The program looks for its modules in ../lib. A wheel
# takes the components program, modules and python.

install(TARGETS kbit RUNTIME DESTINATION bin COMPONENT program)
if(SKBUILD)
  return()
endif()
install(FILES python/kbit/_integrations.py DESTINATION share/kbit COMPONENT program)

# The library for C++ programs: all that the public headers lead to, in one file.
add_library(kbit_shared SHARED)
# These folders define public functions, so all of their objects go in.
foreach(folder base runtime train convert doctor server api)
  target_sources(kbit_shared PRIVATE $<TARGET_OBJECTS:kbit_${folder}>)
endforeach()
target_link_libraries(kbit_shared PRIVATE kbit_server kbit_api)
target_link_options(kbit_shared PRIVATE LINKER:--no-undefined LINKER:-Bsymbolic-functions)
target_include_directories(kbit_shared INTERFACE $<INSTALL_INTERFACE:include>)
target_compile_features(kbit_shared INTERFACE cxx_std_20)
set_target_properties(kbit_shared PROPERTIES OUTPUT_NAME kbit EXPORT_NAME kbit LINKER_LANGUAGE CXX
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
if(KBIT_SANITIZE)
  set_target_properties(kbit_shared PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
install(TARGETS kbit_shared EXPORT kbit LIBRARY DESTINATION lib COMPONENT library)
install(DIRECTORY include/kbit DESTINATION include COMPONENT library)
install(EXPORT kbit NAMESPACE kbit:: FILE kbitConfig.cmake DESTINATION lib/cmake/kbit
  COMPONENT library)
include(CMakePackageConfigHelpers)
write_basic_package_version_file(kbitConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/kbitConfigVersion.cmake DESTINATION lib/cmake/kbit
  COMPONENT library)
install(FILES LICENSE DESTINATION share/doc/kbit RENAME copyright COMPONENT library)

function(kbit_completion shell path)
  install(CODE "execute_process(COMMAND \"$<TARGET_FILE:kbit>\" completion ${shell}
    OUTPUT_FILE \"${PROJECT_BINARY_DIR}/completion.${shell}\" COMMAND_ERROR_IS_FATAL ANY)"
    COMPONENT completion)
  get_filename_component(folder ${path} DIRECTORY)
  get_filename_component(name ${path} NAME)
  install(FILES ${PROJECT_BINARY_DIR}/completion.${shell} DESTINATION ${folder} RENAME ${name}
    COMPONENT completion)
endfunction()
if(NOT CMAKE_CROSSCOMPILING)
  kbit_completion(bash share/bash-completion/completions/kbit)
  kbit_completion(fish share/fish/vendor_completions.d/kbit.fish)
endif()

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The kbit project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Runs and fine-tunes language models in 4 or 8 bits")
set(CPACK_PACKAGE_DESCRIPTION
  "Loads Hugging Face models, fine-tunes them with QLoRA, and serves them.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS ca-certificates)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS openmpi-bin)
set(CPACK_PROJECT_CONFIG_FILE ${CMAKE_CURRENT_LIST_DIR}/debian_depends.cmake)
set(CPACK_KBIT_PROGRAM ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/kbit)
include(CPack)
