# Enables C++, and names all that the build lacks at once, with the command that installs it.

# A header of each, and its package.
set(needs
  boost/beast.hpp=libboost1.81-dev curl/curl.h=libcurl4-openssl-dev fmt/core.h=libfmt-dev
  histedit.h=libedit-dev nlohmann/json.hpp=nlohmann-json3-dev oniguruma.h=libonig-dev
  openssl/evp.h=libssl-dev simdjson.h=libsimdjson-dev utf8proc.h=libutf8proc-dev
  yaml-cpp/yaml.h=libyaml-cpp-dev zlib.h=zlib1g-dev)
set(missing)

find_program(KBIT_ANY_COMPILER NAMES c++ g++ clang++)
if(KBIT_ANY_COMPILER OR CMAKE_CXX_COMPILER OR DEFINED ENV{CXX})
  enable_language(CXX)
else()
  list(APPEND missing g++)
endif()
find_program(KBIT_ANY_PKG_CONFIG NAMES pkg-config pkgconf)
if(NOT KBIT_ANY_PKG_CONFIG)
  list(APPEND missing pkg-config)
endif()
foreach(need IN LISTS needs)
  string(REGEX MATCH "(.*)=(.*)" need ${need})
  set(package ${CMAKE_MATCH_2})
  find_path(KBIT_HEADERS_OF_${package} ${CMAKE_MATCH_1})
  mark_as_advanced(KBIT_HEADERS_OF_${package})
  if(NOT KBIT_HEADERS_OF_${package})
    list(APPEND missing ${package})
  endif()
endforeach()
# The chat page's Markdown parser is compiled into the program, with its licence.
find_file(KBIT_MARKED_JS NAMES marked.umd.min.js marked.min.js marked.umd.js
  PATH_SUFFIXES share/javascript/marked DOC "The browser build of marked, version 4")
find_file(KBIT_MARKED_LICENSE share/doc/libjs-marked/copyright DOC "The licence of marked")
if(NOT KBIT_MARKED_JS OR NOT KBIT_MARKED_LICENSE)
  list(APPEND missing libjs-marked)
endif()
if(KBIT_PYTHON)
  find_package(Python QUIET COMPONENTS Interpreter Development.Module)
  if(NOT Python_Development.Module_FOUND)
    list(APPEND missing python3-dev)
  endif()
endif()
if(missing)
  list(JOIN missing " " packages)
  message(FATAL_ERROR "kbit cannot be built, since packages are missing. On Debian or Ubuntu, run:\n"
    " sudo apt-get install ${packages}\n")
endif()
