// Reads keyword arguments through the option table.
#pragma once

#include "options/reader.h"
#include "options/tables.h"
#include "python/bindings.h"

namespace kbit::python {

/// Stores the keywords in the fields that `reader` is bound to. Each value is a list of texts, as
/// python/kbit/_keywords.py makes it. An empty list stands for None.
void read_keywords(options::Reader& reader, const nb::dict& keywords);

template <class Options>
Options options_from(const nb::dict& keywords) {
  Options result;
  options::Reader reader(options::table_of(result));
  read_keywords(reader, keywords);
  return result;
}

/// Maps each class in `kbit.options` to its keywords, and each keyword to the name of its type. The
/// type is "other" for an option of another tool, which kbit ignores or refuses.
nb::dict keyword_types();

}  // namespace kbit::python
