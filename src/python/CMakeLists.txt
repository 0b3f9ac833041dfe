if(NOT KBIT_PYTHON)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT nanobind_folder)
  message(FATAL_ERROR "nanobind is missing. Install it with:\n ${Python_EXECUTABLE} -m pip install nanobind")
endif()
include(${nanobind_folder}/nanobind-config.cmake)

kbit_sources(sources)
nanobind_add_module(_native NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(_native PRIVATE kbit_api kbit_options)
# Other extension modules bring their own fmt and JSON, and must not meet ours.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _native LIBRARY DESTINATION . COMPONENT python EXCLUDE_FROM_ALL)

# The build folder gets a package too, of links, for PYTHONPATH=build/python.
set(package ${PROJECT_BINARY_DIR}/python/kbit)
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package})
file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/python/kbit/*.*)
foreach(path IN LISTS sources ITEMS ${PROJECT_BINARY_DIR}/bin ${PROJECT_BINARY_DIR}/lib)
  get_filename_component(name ${path} NAME)
  file(CREATE_LINK ${path} ${package}/${name} SYMBOLIC)
endforeach()
# The program looks for this one in the folder above its own.
file(CREATE_LINK ${package}/_convert.py ${PROJECT_BINARY_DIR}/_convert.py SYMBOLIC)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/python/kbit_command.py ${package}/../kbit_command.py SYMBOLIC)
