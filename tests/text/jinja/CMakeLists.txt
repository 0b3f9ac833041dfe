kbit_tests(
  SOURCES builtins_test.cpp errors_test.cpp language_test.cpp template_test.cpp
  LIBRARIES kbit_jinja)
