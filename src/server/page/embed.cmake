# Writes generated/page_files.h, which holds the chat page's files as string literals.

set(page_files)

function(kbit_read_page_file path variable)
  file(READ ${path} text)
  set(${variable} "${text}" PARENT_SCOPE)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
endfunction()

# The literal's suffix gives its length, which would be too long to count at compile time.
function(kbit_add_page_file name text)
  set(page_files "${page_files}    PageFile{\"${name}\", R\"file(${text})file\"sv},\n" PARENT_SCOPE)
endfunction()

file(GLOB paths CONFIGURE_DEPENDS page/*.html page/*.css page/*.js)
foreach(path IN LISTS paths)
  get_filename_component(name ${path} NAME)
  kbit_read_page_file(${path} text)
  kbit_add_page_file(${name} "${text}")
endforeach()

# marked's licence is part of its file, so that every copy of the program carries it.
kbit_read_page_file(${KBIT_MARKED_JS} text)
kbit_read_page_file(${KBIT_MARKED_LICENSE} license)
string(REPLACE "\n" "\n// " license "${license}")
kbit_add_page_file(marked.js "// ${license}\n${text}")

configure_file(page/page_files.h.in generated/page_files.h @ONLY)
