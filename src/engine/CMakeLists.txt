kbit_library(engine SOURCES engine.cpp page_pool.cpp scheduler.cpp PUBLIC kbit_nn kbit_text)
