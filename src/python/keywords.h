// Keyword arguments, read into the options of the same names.
#pragma once

#include <type_traits>

#include "kbit/checkpoint.h"
#include "kbit/merge.h"
#include "python/bindings.h"

namespace kbit::python {

/// A keyword that is unknown, or has a value of the wrong type.
class KeywordError : public Error {
 public:
  using Error::Error;
};

class Keywords {
 public:
  explicit Keywords(nb::dict given) : given_(std::move(given)) {}

  /// None leaves the target as it is.
  template <class T>
  void read(const char* name, T& target) {
    const nb::object value = take(name);
    if (!value.is_none() && !convert(value, target)) throw wrong(name, value, kind_of(target));
  }
  /// Bytes, or a text such as "4GB".
  void read_size(const char* name, std::uint64_t& target);
  /// Throws if any that was given has not been read.
  void finish() const;
  /// Whether it was given, as anything but None.
  bool has(const std::string& name) const;
  const std::vector<std::string>& known() const { return known_; }

 private:
  template <class T>
  static bool convert(nb::handle value, T& target) {
    if (nb::isinstance<nb::bool_>(value) != std::is_same_v<T, bool>) return false;
    return nb::try_cast(value, target);
  }
  template <class T>
  static bool convert(nb::handle value, std::optional<T>& target) {
    return convert(value, target.emplace());
  }
  static bool convert(nb::handle value, std::vector<std::string>& target);

  template <class T>
  static const char* kind_of(const T& /*target*/) {
    if constexpr (requires {
                    typename T::value_type;
                    T().has_value();
                  }) {
      return kind_of(typename T::value_type());
    }
    if (std::is_same_v<T, bool>) return "True or False";
    if (std::is_unsigned_v<T>) return "a whole number of 0 or more";
    if (std::is_integral_v<T>) return "a whole number";
    if (std::is_floating_point_v<T>) return "a number";
    return std::is_same_v<T, std::string> ? "a string" : "a string or a list of strings";
  }

  nb::object take(const char* name);
  static KeywordError wrong(const char* name, nb::handle value, std::string_view expected);

  nb::dict given_;
  std::vector<std::string> known_;
};

// Those that derive from LoadOptions read only what they add to it.
void read_options(Keywords& keywords, LoadOptions& o);
void read_options(Keywords& keywords, GenerateOptions& o);
void read_options(Keywords& keywords, EvalOptions& o);
void read_options(Keywords& keywords, RowEvalOptions& o);
void read_options(Keywords& keywords, TrainOptions& o);
void read_options(Keywords& keywords, QuantizeOptions& o);
void read_options(Keywords& keywords, MergeOptions& o);
void read_options(Keywords& keywords, ExportOptions& o);

/// Whether the loading options may be among the keywords.
enum class Loading { no, yes };

template <class Options>
Options options_from(const nb::dict& given, Loading loading = Loading::no) {
  Keywords keywords(given);
  Options options;
  read_options(keywords, options);
  if constexpr (std::is_base_of_v<LoadOptions, Options>) {
    if (loading == Loading::yes) read_options(keywords, static_cast<LoadOptions&>(options));
  }
  keywords.finish();
  return options;
}

}  // namespace kbit::python
