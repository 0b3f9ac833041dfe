# The settings and the kinds of target that every folder shares.

add_library(kbit_settings INTERFACE)
target_include_directories(kbit_settings INTERFACE
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
# Results are reproducible to the bit only if the compiler fuses no multiply with an add by itself.
target_compile_options(kbit_settings INTERFACE $<$<COMPILE_LANGUAGE:CXX>:
  -Wall -Wextra -Wshadow -Wno-missing-field-initializers -ffp-contract=off -fno-math-errno
  -fno-semantic-interposition -fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=
  $<$<BOOL:${KBIT_WERROR}>:-Werror>>)
if(KBIT_SANITIZE)
  target_compile_options(kbit_settings INTERFACE $<$<COMPILE_LANGUAGE:CXX>:
    -fsanitize=${KBIT_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer>)
  target_link_options(kbit_settings INTERFACE -fsanitize=${KBIT_SANITIZE})
endif()

# kbit_sources(VARIABLE [FOLDER...]) lists the .cpp files in and below the current folder, except for
# those in the named subfolders. A new source file therefore needs no change to a CMake file.
function(kbit_sources variable)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
  foreach(folder IN LISTS ARGN)
    list(FILTER sources EXCLUDE REGEX "^${folder}/")
  endforeach()
  set(${variable} ${sources} PARENT_SCOPE)
endfunction()

# kbit_library(NAME [EXCLUDE FOLDER...] [PUBLIC ...] [PRIVATE ...]) makes the static library
# kbit_NAME from the current folder.
function(kbit_library name)
  cmake_parse_arguments(ARG "" "" "EXCLUDE;PUBLIC;PRIVATE" ${ARGN})
  kbit_sources(sources ${ARG_EXCLUDE})
  add_library(kbit_${name} STATIC ${sources})
  target_link_libraries(kbit_${name} PUBLIC kbit_settings ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
endfunction()

# kbit_module(NAME SOURCE...) makes lib/libkbit_NAME.so, which the program loads when it needs it.
function(kbit_module name)
  add_library(kbit_${name} MODULE ${ARGN})
  target_link_libraries(kbit_${name} PRIVATE kbit_settings)
  set_target_properties(kbit_${name} PROPERTIES CXX_VISIBILITY_PRESET hidden)
  install(TARGETS kbit_${name} LIBRARY DESTINATION lib COMPONENT modules)
endfunction()

# kbit_test_program(NAME SOURCE...) makes a GoogleTest program.
function(kbit_test_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE kbit_test_support)
  # Optimizing test code costs more time than it saves.
  target_compile_options(${name} PRIVATE -O0)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)
endfunction()

# kbit_tests(SOURCES ... LIBRARIES ...) adds to the program unit_tests. There is only one, because
# reading GoogleTest's headers is most of the time that compiling and linting tests takes.
function(kbit_tests)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  target_sources(unit_tests PRIVATE ${ARG_SOURCES})
  target_link_libraries(unit_tests PRIVATE ${ARG_LIBRARIES})
endfunction()
