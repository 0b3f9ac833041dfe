find_package(GTest REQUIRED)
include(GoogleTest)

add_library(kbit_test_support INTERFACE)
target_include_directories(kbit_test_support INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(kbit_test_support INTERFACE kbit_base GTest::gmock GTest::gtest_main)

kbit_test_program(unit_tests)
target_compile_definitions(unit_tests PRIVATE KBIT_SHARED_DATA="${PROJECT_SOURCE_DIR}/../shared/data"
  KBIT_EMULATED_MODULES="${PROJECT_BINARY_DIR}/tests/emulated")

add_library(faulty_renames MODULE support/faulty_renames.cpp)
set_target_properties(faulty_renames PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

foreach(folder IN LISTS KBIT_FOLDERS ITEMS fuzz)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endforeach()
