add_library(kbit_ops INTERFACE)
target_link_libraries(kbit_ops INTERFACE kbit_dist)
