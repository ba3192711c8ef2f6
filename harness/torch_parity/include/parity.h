// parity.h: write and read torch-parity cases from C++17, with no dependencies.
//
//   auto c = parity::Case::fresh("cases/small"); // without the files of an earlier export
//   c.set("num_heads", 2);                       // a line of parity.toml
//   c.write("w_q.weight", wq, {E, E});           // w_q.weight.npy, from a pointer or a container, in row-major order
//   c.write("w_k.npz/weight", wk, {E, E});       // the member "weight" of w_k.npz
//   c.trace("after softmax", p, {H, L, S});      // a value along the way, to find the first wrong step
//
//   parity::Case c(folder);                      // a folder as it is; parity::serve gives you a sweep's
//   int heads = c.get<int>("num_heads");
//   parity::Array<float> q = c.read("q");        // q.shape, q.data
//
//   for (parity::Case& c : parity::cases("generated"))   // from `parity generate`; this needs no Python
//     if (!c.compare("y", my_layer(c))) return 1;
//
// Every other failure throws parity::Error, with the file's name in its message. Without exceptions, it prints that and aborts.
#ifndef TORCH_PARITY_H
#define TORCH_PARITY_H

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <initializer_list>
#include <iostream>
#include <iterator>
#include <limits>
#include <locale>
#include <map>
#include <optional>
#include <set>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace parity {

// A sweep's command exits with this for a shape that it does not support.
inline constexpr int unsupported = 77;

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

namespace detail {

// While one of these lives, every failure's message starts with its path.
class Subject {
 public:
  explicit Subject(const std::filesystem::path& path) : outer_(std::exchange(prefix(), path.string() + ": ")) {}
  ~Subject() { prefix() = outer_; }
  static std::string& prefix() {
    static thread_local std::string text;
    return text;
  }

 private:
  std::string outer_;
};

[[noreturn]] inline void fail(const std::string& problem) {
#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
  throw Error(Subject::prefix() + problem);
#else
  std::fprintf(stderr, "parity: %s%s\n", Subject::prefix().c_str(), problem.c_str());
  std::abort();
#endif
}

}  // namespace detail

// The bits of a 16-bit float. Write a buffer of your own half type as `c.write_as<parity::float16>(...)`.
struct float16 { std::uint16_t bits; };
struct bfloat16 { std::uint16_t bits; };

// The length of one axis, from any integer type, so that {batch, length, width} needs no casts.
struct Extent {
  template <class Int, class = std::enable_if_t<std::is_integral_v<Int>>>
  Extent(Int length) : value(static_cast<std::size_t>(length)) {
    if constexpr (std::is_signed_v<Int>)
      if (length < 0) detail::fail("a shape holds the negative length " + std::to_string(length));
  }
  std::size_t value;
};

struct Shape : std::vector<std::size_t> {
  Shape() = default;
  Shape(std::initializer_list<Extent> lengths) {
    for (Extent length : lengths) push_back(length.value);
  }
  template <class Int>
  Shape(const std::vector<Int>& lengths) {
    for (Extent length : lengths) push_back(length.value);
  }
  std::size_t count() const {
    std::size_t total = 1;
    for (std::size_t length : *this) {
      if (length && total > SIZE_MAX / 8 / length) detail::fail("the shape is too large");
      total *= length;
    }
    return total;
  }
};

// Row-major. Booleans are kept as bytes, since std::vector<bool> has no data().
template <class T>
struct Array {
  Shape shape;
  std::vector<std::conditional_t<std::is_same_v<T, bool>, std::uint8_t, T>> data;
};

namespace detail {

inline bool little_endian() {
  const std::uint16_t one = 1;
  return *reinterpret_cast<const unsigned char*>(&one) == 1;
}

inline void put(std::string& out, std::uint64_t value, int bytes) {
  for (int i = 0; i < bytes; ++i) out += static_cast<char>(value >> 8 * i & 0xff);
}

inline std::string_view slice(std::string_view in, std::size_t at, std::size_t length) {
  if (at > in.size() || length > in.size() - at) fail("it is cut short");
  return in.substr(at, length);
}

inline std::size_t take(std::string_view in, std::size_t at, std::size_t bytes) {
  std::size_t value = 0;
  for (char byte : slice(in, at, bytes)) value = value >> 8 | std::size_t{static_cast<unsigned char>(byte)} << 8 * (bytes - 1);
  return value;
}

inline std::string trim(std::string_view text) {
  const auto first = text.find_first_not_of(" \t\r\n");
  return first == text.npos ? "" : std::string(text.substr(first, text.find_last_not_of(" \t\r\n") - first + 1));
}

inline std::vector<std::filesystem::path> files_in(const std::filesystem::path& folder) {
  std::error_code absent;
  std::vector<std::filesystem::path> files;
  for (const auto& entry : std::filesystem::directory_iterator(folder, absent)) files.push_back(entry.path());
  std::sort(files.begin(), files.end());
  return files;
}

inline std::string read_file(const std::filesystem::path& path) {
  std::error_code problem;
  const auto size = std::filesystem::file_size(path, problem);
  if (problem) {
    std::string others;
    for (const auto& file : files_in(path.parent_path())) others += " " + file.filename().string();
    fail(problem.message() + (others.empty() ? "" : ". The folder holds" + others.substr(0, 500)));
  }
  std::string content(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(content.data(), static_cast<std::streamsize>(size)))
    fail("it cannot be read");
  return content;
}

// Through a hidden draft, so that a crash or a full disk leaves the earlier file whole.
inline bool try_to_write(const std::filesystem::path& path, const std::string& content) {
  const auto draft = path.parent_path() / ("." + path.filename().string() + ".draft");
  std::error_code problem;
  std::filesystem::create_directories(path.parent_path(), problem);  // if this fails, so does the next line
  std::ofstream file(draft, std::ios::binary);
  file.write(content.data(), static_cast<std::streamsize>(content.size()));
  file.close();
  if (file) std::filesystem::rename(draft, path, problem);
  const bool is_written = file && !problem;
  if (!is_written) std::filesystem::remove(draft, problem);
  return is_written;
}

inline void write_file(const std::filesystem::path& path, const std::string& content) {
  if (!try_to_write(path, content)) fail("it cannot be written");
}

// ---- .npy

// Ours, or C++23's, which has the size of a float16 but fewer digits.
template <class T>
constexpr bool is_bfloat16() {
  return std::is_same_v<T, bfloat16> || (std::is_floating_point_v<T> && std::numeric_limits<T>::digits == 8);
}

template <class T>
std::string type_code() {
  if constexpr (std::is_same_v<T, bool>) return "b1";
  else if constexpr (std::is_same_v<T, float16>) return "f2";
  else if constexpr (is_bfloat16<T>()) return "V2";  // as MLX and JAX save it
  else {
    static_assert(std::is_arithmetic_v<T> && sizeof(T) <= 8, "write numbers, or name the type with write_as");
    return (std::is_floating_point_v<T> ? "f" : std::is_signed_v<T> ? "i" : "u") + std::to_string(sizeof(T));
  }
}

template <class T>
std::string encode_npy(const void* values, const Shape& shape) {
  std::string header = "{'descr': '";
  header += sizeof(T) == 1 ? '|' : little_endian() ? '<' : '>';
  header += type_code<T>() + "', 'fortran_order': False, 'shape': (";
  for (std::size_t length : shape) header += std::to_string(length) + ", ";
  header += "), }";
  header.append(63 - (10 + header.size()) % 64, ' ');
  std::string out("\x93NUMPY\x01\x00", 8);
  put(out, header.size() + 1, 2);
  out += header + '\n';
  return shape.count() ? out.append(static_cast<const char*>(values), shape.count() * sizeof(T)) : out;
}

inline float to_float(bfloat16 value) {
  const std::uint32_t bits = std::uint32_t{value.bits} << 16;
  float result;
  std::memcpy(&result, &bits, 4);
  return result;
}

inline float to_float(float16 value) {
  const int exponent = value.bits >> 10 & 31, fraction = value.bits & 1023;
  using limits = std::numeric_limits<float>;
  float size = fraction ? limits::quiet_NaN() : limits::infinity();
  if (exponent < 31)
    size = static_cast<float>(exponent ? fraction + 1024 : 2 * fraction) * static_cast<float>(1 << exponent) / (1 << 25);
  return value.bits >> 15 ? -size : size;
}

// The text after 'key': in a header, up to one of `ends`.
inline std::string field(std::string_view header, const std::string& key, std::string_view ends) {
  const auto name = header.find(key), colon = header.find(':', name), end = header.find_first_of(ends, colon);
  if (end == header.npos) fail("its header has no " + key);
  return trim(header.substr(colon + 1, end - colon - 1));
}

inline Shape parse_shape(const std::string& text) {
  if (text.empty() || text[0] != '(') fail("its header has no shape");
  Shape shape;
  std::istringstream items(trim(text.substr(1)));
  for (std::string item; std::getline(items, item, ',');) {
    item = trim(item);
    if (item.empty() || item.size() > 18 || item.find_first_not_of("0123456789") != item.npos)
      fail("its header has a damaged shape");
    shape.push_back(std::stoull(item));
  }
  return shape;
}

// Fills `out` if the file's type is Stored.
template <class Stored, class T>
bool convert(const std::string& descr, std::string_view data, bool fortran, Array<T>& out) {
  if (descr.substr(1) != type_code<Stored>()) return false;
  const std::size_t count = out.shape.count();
  if (data.size() != count * sizeof(Stored))
    fail("it holds " + std::to_string(data.size()) + " bytes of data, but its header needs " +
                std::to_string(count * sizeof(Stored)));
  constexpr bool is_half = std::is_class_v<Stored>;
  if ((is_half || std::is_floating_point_v<Stored>) && !std::is_floating_point_v<T>)
    fail("it holds floating-point numbers: read it as float or double");
  const bool swap = descr[0] == (little_endian() ? '>' : '<');
  out.data.resize(count);
  for (std::size_t i = 0; i < count; ++i) {
    std::size_t source = fortran ? 0 : i;
    for (std::size_t axis = out.shape.size(), rest = i; fortran && axis-- > 0; rest /= out.shape[axis])
      source = source * out.shape[axis] + rest % out.shape[axis];
    char bytes[sizeof(Stored)];
    std::memcpy(bytes, data.data() + source * sizeof bytes, sizeof bytes);
    if (swap) std::reverse(bytes, bytes + sizeof bytes);
    std::conditional_t<std::is_same_v<Stored, bool>, std::uint8_t, Stored> value;
    std::memcpy(&value, bytes, sizeof bytes);
    if constexpr (is_half) out.data[i] = static_cast<T>(to_float(value));
    else out.data[i] = static_cast<T>(value);
  }
  return true;
}

template <class T, class... Stored>
bool convert_any(const std::string& descr, std::string_view data, bool fortran, Array<T>& out) {
  return (convert<Stored>(descr, data, fortran, out) || ...);
}

template <class T>
Array<T> decode_npy(std::string_view file) {
  if (file.substr(0, 6) != "\x93NUMPY") fail("it has no .npy header");
  const std::size_t version = take(file, 6, 2), start = version == 1 ? 10 : 12;
  if (version < 1 || version > 3) fail("its format version is unknown");
  const std::string_view header = slice(file, start, take(file, 8, start - 8));
  const std::string order = field(header, "fortran_order", ",}"), quoted = field(header, "descr", ",}");
  if (order != "True" && order != "False") fail("its header has a damaged fortran_order");
  const std::string descr = quoted.size() == 5 ? quoted.substr(1, 3) : "?";
  Array<T> out{parse_shape(field(header, "shape", ")")), {}};
  if (descr.find_first_of("<>|=") != 0 ||
      !convert_any<T, float, double, float16, bfloat16, bool, std::int8_t, std::uint8_t, std::int16_t, std::uint16_t,
                   std::int32_t, std::uint32_t, std::int64_t, std::uint64_t>(
          descr, file.substr(start + header.size()), order == "True", out))
    fail("its type " + quoted + " is not supported");
  return out;
}

// ---- .npz: a zip archive of .npy files, without compression

using Members = std::map<std::string, std::string>;

inline std::uint32_t crc32(std::string_view data) {
  static const auto table = [] {
    std::array<std::uint32_t, 256> entries{};
    for (std::uint32_t i = 0; i < 256; ++i) {
      entries[i] = i;
      for (int bit = 0; bit < 8; ++bit) entries[i] = entries[i] >> 1 ^ (entries[i] & 1 ? 0xedb88320u : 0);
    }
    return entries;
  }();
  std::uint32_t crc = ~0u;
  for (char byte : data) crc = table[(crc ^ static_cast<unsigned char>(byte)) & 0xff] ^ crc >> 8;
  return ~crc;
}

inline std::string encode_npz(const Members& members) {
  std::string out, directory;
  for (const auto& [name, content] : members) {
    std::string fields("\x14\0\0\x08\0\0\0\0\x21\0", 10);  // version 2.0, UTF-8 names, stored, 1980-01-01
    for (std::size_t value : {std::size_t{crc32(content)}, content.size(), content.size(), name.size()}) put(fields, value, 4);
    directory += std::string("PK\1\2\x14\0", 6) + fields + std::string(10, '\0');
    put(directory, out.size(), 4);
    directory += name;
    out += "PK\3\4" + fields + name + content;
  }
  if (out.size() >= 0x7fffffff || members.size() >= 0xffff) fail("it would exceed 2 GiB: write .npy files instead");
  std::string end("PK\5\6\0\0\0\0", 8);
  put(end, members.size() * 0x10001, 4);  // on this disk, and in all
  put(end, directory.size(), 4);
  put(end, out.size(), 6);  // and an empty comment
  return out + directory + end;
}

inline Members decode_npz(std::string_view file) {
  const auto end = file.rfind("PK\5\6");
  if (end == file.npos) fail("it is not a complete .npz archive");
  Members members;
  std::size_t at = take(file, end + 16, 4);
  for (std::size_t left = take(file, end + 10, 2); left > 0; --left) {
    if (slice(file, at, 4) != "PK\1\2") fail("its directory is damaged");
    if (take(file, at + 10, 2)) fail("it is compressed: save it with numpy.savez");
    const std::size_t local = take(file, at + 42, 4);
    const auto content = slice(file, local + 30 + take(file, local + 26, 2) + take(file, local + 28, 2), take(file, at + 24, 4));
    if (crc32(content) != take(file, at + 16, 4)) fail("its checksum is wrong");
    if (!members.emplace(slice(file, at + 46, take(file, at + 28, 2)), content).second) fail("it holds a member twice");
    at += 46 + take(file, at + 28, 2) + take(file, at + 30, 2) + take(file, at + 32, 2);
  }
  return members;
}

// ---- parity.toml

// set() ends its lines with this, so that fresh() can tell them from those that you wrote.
inline constexpr std::string_view exported_mark = "  # set by parity.h";

// The file's statements. One is a line, or several if a list or a string goes on.
inline std::vector<std::string> read_statements(const std::filesystem::path& path) {
  std::vector<std::string> statements;
  std::ifstream file(path, std::ios::binary);
  int depth = 0;
  char quote = 0;
  for (std::string line; std::getline(file, line);) {
    if (statements.empty() && line.rfind("\xef\xbb\xbf", 0) == 0) line.erase(0, 3);
    if (depth > 0 || quote) statements.back() += '\n' + line;
    else statements.push_back(line);
    for (std::size_t i = 0; i < line.size() && (quote || line[i] != '#'); ++i) {
      if (quote == '"' && line[i] == '\\') ++i;
      else if (quote) quote = line[i] == quote ? '\0' : quote;
      else if (line[i] == '"' || line[i] == '\'') quote = line[i];
      else depth += (line[i] == '[' || line[i] == '{') - (line[i] == ']' || line[i] == '}');
    }
  }
  return statements;
}

inline void write_statements(const std::filesystem::path& path, const std::vector<std::string>& statements) {
  std::string content;
  for (const std::string& statement : statements) content += statement + '\n';
  write_file(path, content);
}

inline std::string unquoted(const std::string& text) {
  return text.size() > 1 && (text[0] == '"' || text[0] == '\'') ? text.substr(1, text.size() - 2) : text;
}

inline bool is_table(const std::string& statement) { return trim(statement).rfind('[', 0) == 0; }

// The key's statement, or else where the top-level settings end.
inline std::vector<std::string>::iterator find_setting(std::vector<std::string>& statements, const std::string& key) {
  return std::find_if(statements.begin(), statements.end(), [&](const std::string& statement) {
    const auto equals = statement.find('=');
    return is_table(statement) || (equals != statement.npos && unquoted(trim(statement.substr(0, equals))) == key);
  });
}

// ---- what an earlier export left

// Whether the array of this name is something that your code computed.
inline bool is_output(const std::string& name) {
  const std::string family = name.substr(0, name.find('.'));
  for (const char* known : {"y", "logits", "lse", "attn_weights", "hidden_states", "attentions", "grad", "trace"})
    if (family == known) return true;
  return false;
}

inline bool safetensors_hold_output(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string length(8, '\0');
  if (!file.read(length.data(), 8) || take(length, 4, 4) || take(length, 0, 4) > 100000000) return false;  // its limit
  std::string header(take(length, 0, 4), '\0');
  file.read(header.data(), static_cast<std::streamsize>(header.size()));
  std::istringstream pieces(header);
  for (std::string piece; std::getline(pieces, piece, '"');)
    if (is_output(piece)) return true;
  return false;
}

// parity.h cannot write a model's .safetensors or .bin again, so those go only if they hold an output.
inline bool is_left_by_export(const std::filesystem::path& path) {
  std::string name = path.filename().string();
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  const auto suffix = std::filesystem::path(name).extension();
  if (suffix == ".npy" || suffix == ".npz" || name == "traces.txt") return true;
  if (suffix == ".safetensors") return is_output(name) || safetensors_hold_output(path);
  return (suffix == ".bin" || suffix == ".raw") && is_output(name);
}

}  // namespace detail

// How an output compares with its expected values. It is true if it passes, and prints as its message.
struct Comparison {
  double score = 0;        // the error as a multiple of what rounding can explain; up to 1 passes
  Shape worst;             // the index of the element that is furthest off, in units of its noise
  double got = 0, expected = 0;  // there
  std::string message;
  bool passed = false;

  explicit operator bool() const { return passed; }
  friend std::ostream& operator<<(std::ostream& out, const Comparison& comparison) { return out << comparison.message; }
};

namespace detail {

// By its bits, since -ffast-math lets a compiler assume that every number is finite.
inline std::uint64_t size_bits(double value) {
  std::uint64_t bits;
  std::memcpy(&bits, &value, 8);
  return bits << 1 >> 1;
}
inline bool is_finite(double value) { return size_bits(value) < 0x7ff0000000000000; }

// The score is 1 where one element is 6 standard deviations off, or their RMS is 2. An infinite sigma marks an element
// that must only be finite, and an expected NaN one that may be anything.
inline Comparison compare(const Array<double>& got, const Array<double>& expected, const Array<double>& sigma) {
  if (sigma.shape != expected.shape) fail("its expected values and their sigma differ in shape");
  double largest = 0, squares = 0, count = 0;
  std::size_t at = 0;
  bool broken = false;
  for (std::size_t i = 0; i < got.data.size() && !broken; ++i) {
    if (!is_finite(expected.data[i])) continue;
    if ((broken = !is_finite(got.data[i]))) at = i;
    if (broken || !is_finite(sigma.data[i])) continue;
    if (!(sigma.data[i] > 0)) fail("its sigma is not positive");
    const double z = (std::min)(std::abs(got.data[i] - expected.data[i]) / sigma.data[i], 1e100);
    if (z > largest) largest = z, at = i;
    squares += z * z;
    ++count;
  }
  if (!count && !broken) fail("it has no element to compare");
  Comparison result;
  result.score = broken ? (std::numeric_limits<double>::max)() : (std::max)(largest / 6, std::sqrt(squares / count) / 2);
  result.passed = !broken && result.score <= 1;
  result.got = got.data[at];
  result.expected = expected.data[at];
  result.worst = expected.shape;
  for (std::size_t axis = result.worst.size(); axis-- > 0; at /= expected.shape[axis]) result.worst[axis] = at % expected.shape[axis];
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text.precision(3);
  if (broken) text << "not finite";
  else text << result.score << "x rounding noise";
  text.precision(9);
  text << ", worst at [";
  for (std::size_t axis = 0; axis < result.worst.size(); ++axis) text << (axis ? ", " : "") << result.worst[axis];
  text << "]: " << result.got << ", expected " << result.expected;
  result.message = text.str();
  return result;
}

}  // namespace detail

// A case's folder. A name is that of an array ("y", in y.npy) or of an archive's member ("w_q.npz/weight").
class Case {
 public:
  explicit Case(std::filesystem::path folder) : folder_(std::move(folder)) {}

  // Deletes an earlier export, so that none of it is judged: the .npy and .npz files, other files that hold an output,
  // and the settings that set() wrote. The lines of parity.toml that you wrote stay.
  static Case fresh(const std::filesystem::path& folder) {
    const auto remove = [](const std::filesystem::path& file) {
      std::error_code problem;
      std::filesystem::remove(file, problem);
      if (problem) detail::fail(file.string() + ": " + problem.message());
    };
    for (const auto& file : detail::files_in(folder))
      if (detail::is_left_by_export(file)) remove(file);

    const auto settings = folder / "parity.toml";
    const auto statements = detail::read_statements(settings);
    std::vector<std::string> kept;
    for (const std::string& statement : statements)
      if (statement.find(detail::exported_mark) == statement.npos) kept.push_back(statement);
    if (kept.size() == statements.size()) return Case(folder);
    if (kept.empty()) {
      remove(settings);
    } else {
      const detail::Subject subject(settings);
      detail::write_statements(settings, kept);
    }
    return Case(folder);
  }

  const std::filesystem::path& folder() const { return folder_; }

  template <class T>
  void write(const std::string& name, const T* values, const Shape& shape) {
    write_as<T>(name, values, shape);
  }

  // From a std::vector, a std::array, or anything else with data() and size().
  template <class Container, class = decltype(std::declval<const Container&>().data())>
  void write(const std::string& name, const Container& values, const Shape& shape) {
    if (static_cast<std::size_t>(values.size()) != shape.count())
      detail::fail(name + ": there are " + std::to_string(values.size()) + " values, but the shape needs " +
                  std::to_string(shape.count()));
    write(name, values.data(), shape);
  }

  void write(const std::string& name, const std::vector<bool>& values, const Shape& shape) {
    write(name, std::vector<std::uint8_t>(values.begin(), values.end()), shape);
  }

  // Takes the memory at `values` for elements of type T.
  template <class T>
  void write_as(const std::string& name, const void* values, const Shape& shape) {
    const auto [file, member] = locate(name);
    const detail::Subject subject(folder_ / (member.empty() ? file : name));
    std::string content = detail::encode_npy<T>(values, shape);
    if (member.empty()) uncompared_.insert(file.substr(0, file.size() - 4));
    if (!member.empty()) {  // the archive's other members stay
      auto members = has(name) ? detail::decode_npz(detail::read_file(folder_ / file)) : detail::Members{};
      members[member] = std::move(content);
      content = detail::encode_npz(members);
    }
    detail::write_file(folder_ / file, content);
  }

  // A value along the way, under any name and in any shape. traces.txt keeps their order. A name that comes again, as in
  // a loop over the layers, gets ".2", ".3" and so on. Returns the values, so that it fits into an expression.
  template <class Values>
  const Values& trace(const std::string& name, const Values& values, const Shape& shape) {
    const int count = ++trace_counts_[name];
    std::string unique = count == 1 ? name : name + "." + std::to_string(count);
    std::replace_if(unique.begin(), unique.end(), [](char c) { return std::strchr("/\\:*?\"<>|\n", c) != nullptr; }, '_');
    write("trace." + unique + ".npy", values, shape);
    const detail::Subject subject(folder_ / "traces.txt");
    detail::write_file(folder_ / "traces.txt", trace_order_ += unique + '\n');
    return values;
  }

  // Compares an output, in row-major order, with what `parity generate` expects. The result is printed. A wrong output is
  // left in the folder, so that `parity check` can name the cause.
  template <class Container, class = decltype(std::declval<const Container&>().data())>
  Comparison compare(const std::string& name, const Container& values) {
    return compare(name, values.data(), static_cast<std::size_t>(values.size()));
  }

  template <class T>
  Comparison compare(const std::string& name, const T* values, std::size_t count) {
    return compare_as<T>(name, values, count);
  }

  // Takes the memory at `values` for elements of type T.
  template <class T>
  Comparison compare_as(const std::string& name, const void* values, std::size_t count) {
    const Shape shape = read<double>("expected." + name + ".npy").shape;
    return compare_encoded(name, detail::encode_npy<T>(values, count == shape.count() ? shape : Shape{count}));
  }

  // For a generated case: compares the outputs that were only written. True if there was any output, and all passed.
  bool passes() {
    for (const std::string& name : std::set<std::string>(uncompared_))
      if (has("expected." + name + ".sigma.npy")) compare_encoded(name, detail::read_file(folder_ / locate(name).first));
    if (!passes_ && !failures_) std::fprintf(stderr, "%s: no output was written or compared\n", folder_.string().c_str());
    return passes_ && !failures_;
  }

  // Whether `parity generate` wrote this folder.
  bool is_generated() const {
    const auto files = detail::files_in(folder_);
    return std::any_of(files.begin(), files.end(), [](const std::filesystem::path& file) {
      const std::string name = file.filename().string();
      return name.rfind("expected.", 0) == 0 && name.find(".sigma.npy") != name.npos;
    });
  }

  // Whether the array's file exists.
  bool has(const std::string& name) const {
    std::error_code unreachable;
    return std::filesystem::exists(folder_ / locate(name).first, unreachable);
  }

  // Converts from the file's type, byte order and memory order.
  template <class T = float>
  Array<T> read(const std::string& name) const {
    const auto [file, member] = locate(name);
    const detail::Subject subject(folder_ / (member.empty() ? file : name));
    const std::string content = detail::read_file(folder_ / file);
    if (member.empty()) return detail::decode_npy<T>(content);
    const detail::Members members = detail::decode_npz(content);
    if (!members.count(member)) detail::fail("there is no such member");
    return detail::decode_npy<T>(members.at(member));
  }

  // States a number, a flag or a word in this folder's parity.toml, and keeps its other lines.
  template <class T>
  void set(const std::string& key, const T& value) {
    const detail::Subject subject(folder_ / "parity.toml");
    std::ostringstream text;
    text.imbue(std::locale::classic());
    text.precision(std::is_same_v<T, float> ? 9 : 17);
    if constexpr (std::is_arithmetic_v<T>) text << std::boolalpha << value;
    else text << '\'' << value << '\'';
    if (text.str().find('\n') != std::string::npos || text.str().find('\'', 1) < text.str().size() - 1)
      detail::fail("the value of " + key + " holds a quote or a line break");
    auto statements = detail::read_statements(folder_ / "parity.toml");
    auto at = detail::find_setting(statements, key);
    if (at != statements.end() && !detail::is_table(*at)) at = statements.erase(at);
    statements.insert(at, key + " = " + text.str() + std::string(detail::exported_mark));
    detail::write_statements(folder_ / "parity.toml", statements);
  }

  // A setting of this folder's own parity.toml, which in a sweep states them all.
  template <class T>
  T get(const std::string& key, std::optional<T> fallback = std::nullopt) const {
    const detail::Subject subject(folder_ / "parity.toml");
    auto statements = detail::read_statements(folder_ / "parity.toml");
    const auto at = detail::find_setting(statements, key);
    if (at == statements.end() || detail::is_table(*at)) {
      if (!fallback) detail::fail(statements.empty() ? "it is missing or empty" : "it has no " + key);
      return *fallback;
    }
    const std::size_t start = at->find('=') + 1;
    const std::string text = detail::unquoted(detail::trim(at->substr(start, at->find('#', start) - start)));
    if constexpr (std::is_same_v<T, std::string>) return text;
    else {
      std::istringstream in(text);
      in.imbue(std::locale::classic());
      T value;
      if (!(in >> std::boolalpha >> value) || in.peek() != std::char_traits<char>::eof())
        detail::fail(key + " = " + text + " is not of the type that was asked for");
      return value;
    }
  }

 private:
  // `file` is the content of an .npy file.
  Comparison compare_encoded(const std::string& name, const std::string& file) {
    const auto expected = read<double>("expected." + name + ".npy"), sigma = read<double>("expected." + name + ".sigma.npy");
    const detail::Subject subject(folder_ / name);
    const auto got = detail::decode_npy<double>(file);
    Comparison result;
    if (got.data.size() == expected.data.size()) {
      result = detail::compare(got, expected, sigma);
    } else {
      result.score = (std::numeric_limits<double>::max)();
      result.message = std::to_string(got.data.size()) + " values, expected " + std::to_string(expected.data.size());
    }
    result.message = (result ? "PASS " : "FAIL ") + folder_.string() + ": " + name + ": " + result.message;
    // After a pass too, if an earlier failure has left its output. The folder may be read-only, as on a device.
    const bool is_left = (!result || has(name)) && detail::try_to_write(folder_ / locate(name).first, file);
    if (!result && is_left) result.message += ". For the cause, run: parity check " + folder_.string();
    std::fprintf(stderr, "%s\n", result.message.c_str());
    uncompared_.erase(name);
    ++(result ? passes_ : failures_);
    return result;
  }

  // The file, and the member in it if it is an archive.
  static std::pair<std::string, std::string> locate(const std::string& name) {
    const auto split = name.find(".npz/");
    if (split == name.npos) return {std::filesystem::path(name).extension() == ".npy" ? name : name + ".npy", ""};
    return {name.substr(0, split + 4), name.substr(split + 5) + ".npy"};
  }

  std::filesystem::path folder_;
  std::map<std::string, int> trace_counts_;
  std::string trace_order_;
  std::set<std::string> uncompared_;  // the arrays that this object has written
  int passes_ = 0, failures_ = 0;
};

// The generated cases at or below a folder, in order. If there is none, that is a failure.
inline std::vector<Case> cases(const std::filesystem::path& folder) {
  std::vector<Case> found;
  for (std::vector<std::filesystem::path> pending{folder}; !pending.empty();) {
    const auto here = pending.back();
    pending.pop_back();
    const auto files = detail::files_in(here);
    for (auto file = files.rbegin(); file != files.rend(); ++file) {
      const std::string name = file->filename().string();
      std::error_code unreachable;
      if (name[0] != '.' && std::filesystem::is_directory(*file, unreachable)) pending.push_back(*file);
    }
    if (Case(here).is_generated()) found.emplace_back(here);
  }
  if (found.empty()) detail::fail(folder.string() + ": there is no generated case. Run `parity generate`.");
  return found;
}

// The whole main() of a sweep's subject. `compute(Case&)` writes the outputs, and may return parity::unsupported. It is
// called for the folder in argv[1] or, under --persistent, for each folder that comes on standard input. For a generated
// case it also compares the outputs, and returns 1 if one is wrong.
template <class Compute>
int serve(int argc, char** argv, Compute compute) {
  const auto run = [&](const std::string& folder) -> int {
    Case c(folder);
    int status = 0;
    if constexpr (std::is_void_v<decltype(compute(c))>) compute(c);
    else status = compute(c);
    return status == 0 && c.is_generated() && !c.passes() ? 1 : status;
  };
  if (argc > 1) return run(argv[1]);
  for (std::string folder; std::getline(std::cin, folder);) {
    const int status = run(folder);
    if (status != 0 && status != unsupported) return status;
    std::fputs(status ? "\nparity: unsupported\n" : "\nparity: done\n", stdout);
    std::fflush(stdout);
  }
  return 0;
}

}  // namespace parity

#endif  // TORCH_PARITY_H
