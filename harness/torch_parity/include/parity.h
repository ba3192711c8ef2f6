// parity.h: write and read torch-parity cases from C++17, with no dependencies.
//
//   auto c = parity::Case::fresh("cases/small"); // without the files of an earlier export
//   c.set("num_heads", 2);                       // a line of parity.toml
//   c.write("w_q.weight", wq, {E, E});           // w_q.weight.npy, from a pointer or a container, in row-major order
//   c.write("w_k.npz/weight", wk, {E, E});       // the member "weight" of w_k.npz
//
//   parity::Case c(argv[1]);                     // a folder as it is, such as a sweep's
//   int heads = c.get<int>("num_heads");
//   parity::Array<float> q = c.read("q");        // q.shape, q.data
//
// Every failure throws parity::Error, with the file's name in its message.
#ifndef TORCH_PARITY_H
#define TORCH_PARITY_H

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <initializer_list>
#include <iterator>
#include <limits>
#include <locale>
#include <map>
#include <optional>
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

// The bits of a 16-bit float. Write a buffer of your own half type as `c.write_as<parity::float16>(...)`.
struct float16 { std::uint16_t bits; };
struct bfloat16 { std::uint16_t bits; };

// The length of one axis, from any integer type, so that {batch, length, width} needs no casts.
struct Extent {
  template <class Int, class = std::enable_if_t<std::is_integral_v<Int>>>
  Extent(Int length) : value(static_cast<std::size_t>(length)) {
    if constexpr (std::is_signed_v<Int>)
      if (length < 0) throw Error("a shape holds the negative length " + std::to_string(length));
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
      if (length && total > std::numeric_limits<std::size_t>::max() / 8 / length) throw Error("the shape is too large");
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
  if (at > in.size() || length > in.size() - at) throw Error("it is cut short");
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
    throw Error(problem.message() + (others.empty() ? "" : ". The folder holds" + others.substr(0, 500)));
  }
  std::string content(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(content.data(), static_cast<std::streamsize>(size)))
    throw Error("it cannot be read");
  return content;
}

inline void write_file(const std::filesystem::path& path, const std::string& content) {
  std::error_code reported_below;
  std::filesystem::create_directories(path.parent_path(), reported_below);
  std::ofstream file(path, std::ios::binary);
  file.write(content.data(), static_cast<std::streamsize>(content.size()));
  file.close();
  if (!file) throw Error("it cannot be written");
}

// ---- .npy

template <class T>
std::string type_code() {
  if constexpr (std::is_same_v<T, bool>) return "b1";
  else if constexpr (std::is_same_v<T, float16>) return "f2";
  else if constexpr (std::is_same_v<T, bfloat16>) return "V2";  // as MLX and JAX save it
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
  if (end == header.npos) throw Error("its header has no " + key);
  return trim(header.substr(colon + 1, end - colon - 1));
}

inline Shape parse_shape(const std::string& text) {
  if (text.empty() || text[0] != '(') throw Error("its header has no shape");
  Shape shape;
  std::istringstream items(trim(text.substr(1)));
  for (std::string item; std::getline(items, item, ',');) {
    item = trim(item);
    if (item.empty() || item.size() > 18 || item.find_first_not_of("0123456789") != item.npos)
      throw Error("its header has a damaged shape");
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
    throw Error("it holds " + std::to_string(data.size()) + " bytes of data, but its header needs " +
                std::to_string(count * sizeof(Stored)));
  constexpr bool is_half = std::is_class_v<Stored>;
  if ((is_half || std::is_floating_point_v<Stored>) && !std::is_floating_point_v<T>)
    throw Error("it holds floating-point numbers: read it as float or double");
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
  if (file.substr(0, 6) != "\x93NUMPY") throw Error("it has no .npy header");
  const std::size_t version = take(file, 6, 2), start = version == 1 ? 10 : 12;
  if (version < 1 || version > 3) throw Error("its format version is unknown");
  const std::string_view header = slice(file, start, take(file, 8, start - 8));
  const std::string order = field(header, "fortran_order", ",}"), quoted = field(header, "descr", ",}");
  if (order != "True" && order != "False") throw Error("its header has a damaged fortran_order");
  const std::string descr = quoted.size() == 5 ? quoted.substr(1, 3) : "?";
  Array<T> out{parse_shape(field(header, "shape", ")")), {}};
  if (descr.find_first_of("<>|=") != 0 ||
      !convert_any<T, float, double, float16, bfloat16, bool, std::int8_t, std::uint8_t, std::int16_t, std::uint16_t,
                   std::int32_t, std::uint32_t, std::int64_t, std::uint64_t>(
          descr, file.substr(start + header.size()), order == "True", out))
    throw Error("its type " + quoted + " is not supported");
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
  if (out.size() >= 0x7fffffff || members.size() >= 0xffff) throw Error("it would exceed 2 GiB: write .npy files instead");
  std::string end("PK\5\6\0\0\0\0", 8);
  put(end, members.size() * 0x10001, 4);  // on this disk, and in all
  put(end, directory.size(), 4);
  put(end, out.size(), 6);  // and an empty comment
  return out + directory + end;
}

inline std::string_view npz_member(std::string_view file, const std::string& name) {
  const auto end = file.rfind("PK\5\6");
  if (end == file.npos) throw Error("it is not a complete .npz archive");
  std::optional<std::string_view> found;
  std::size_t at = take(file, end + 16, 4);
  for (std::size_t left = take(file, end + 10, 2); left > 0; --left) {
    if (slice(file, at, 4) != "PK\1\2") throw Error("its directory is damaged");
    if (slice(file, at + 46, take(file, at + 28, 2)) == name) {
      if (found) throw Error("it holds this member twice");
      if (take(file, at + 10, 2)) throw Error("it is compressed: save it with numpy.savez");
      const std::size_t local = take(file, at + 42, 4);
      found = slice(file, local + 30 + take(file, local + 26, 2) + take(file, local + 28, 2), take(file, at + 24, 4));
      if (crc32(*found) != take(file, at + 16, 4)) throw Error("its checksum is wrong");
    }
    at += 46 + take(file, at + 28, 2) + take(file, at + 30, 2) + take(file, at + 32, 2);
  }
  if (!found) throw Error("there is no such member");
  return *found;
}

}  // namespace detail

// A case's folder. A name is that of an array ("y", in y.npy) or of an archive's member ("w_q.npz/weight").
class Case {
 public:
  explicit Case(std::filesystem::path folder) : folder_(std::move(folder)) {}

  // Deletes the folder's .npy and .npz files and its parity.toml, so that nothing of an earlier export is judged.
  static Case fresh(const std::filesystem::path& folder) {
    for (const auto& file : detail::files_in(folder)) {
      std::error_code problem;
      if (file.extension() == ".npy" || file.extension() == ".npz" || file.filename() == "parity.toml")
        std::filesystem::remove(file, problem);
      if (problem) throw Error(file.string() + ": " + problem.message());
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
      throw Error(name + ": there are " + std::to_string(values.size()) + " values, but the shape needs " +
                  std::to_string(shape.count()));
    write(name, values.data(), shape);
  }

  void write(const std::string& name, const std::vector<bool>& values, const Shape& shape) {
    write(name, std::vector<std::uint8_t>(values.begin(), values.end()), shape);
  }

  // Takes the memory at `values` for elements of type T.
  template <class T>
  void write_as(const std::string& name, const void* values, const Shape& shape) {
    const auto place = locate(name);
    naming(name, [&] {
      std::string content = detail::encode_npy<T>(values, shape);
      if (!place.second.empty()) {  // an archive starts afresh with each Case, so nothing is left of an earlier export
        archives_[place.first][place.second] = std::move(content);
        content = detail::encode_npz(archives_[place.first]);
      }
      detail::write_file(folder_ / place.first, content);
    });
  }

  // Whether the array's file exists.
  bool has(const std::string& name) const { return std::filesystem::exists(folder_ / locate(name).first); }

  // Converts from the file's type, byte order and memory order.
  template <class T = float>
  Array<T> read(const std::string& name) const {
    const auto place = locate(name);
    return naming(name, [&] {
      const std::string file = detail::read_file(folder_ / place.first);
      return detail::decode_npy<T>(place.second.empty() ? file : detail::npz_member(file, place.second));
    });
  }

  // States a number, a flag or a word in this folder's parity.toml, and keeps its other lines.
  template <class T>
  void set(const std::string& key, const T& value) {
    std::ostringstream text;
    text.imbue(std::locale::classic());
    text.precision(std::is_same_v<T, float> ? 9 : 17);
    if constexpr (std::is_arithmetic_v<T>) text << std::boolalpha << value;
    else text << '\'' << value << '\'';
    std::vector<std::string> lines = settings_lines();
    auto at = find_setting(lines, key);
    if (at != lines.end() && detail::trim(*at)[0] != '[') at = lines.erase(at);
    lines.insert(at, key + " = " + text.str());
    std::string content;
    for (const std::string& line : lines) content += line + '\n';
    naming("parity.toml", [&] { detail::write_file(folder_ / "parity.toml", content); });
  }

  // A setting of this folder's own parity.toml, which in a sweep states them all.
  template <class T>
  T get(const std::string& key, std::optional<T> fallback = std::nullopt) const {
    std::vector<std::string> lines = settings_lines();
    const auto at = find_setting(lines, key);
    return naming("parity.toml", [&]() -> T {
      if (at == lines.end() || detail::trim(*at)[0] == '[')
        return fallback ? *fallback : throw Error(lines.empty() ? "it is missing or empty" : "it has no " + key);
      const std::size_t start = at->find('=') + 1;
      std::string text = detail::trim(at->substr(start, at->find('#', start) - start));
      if (text.size() > 1 && (text[0] == '"' || text[0] == '\'')) text = text.substr(1, text.size() - 2);
      if constexpr (std::is_same_v<T, std::string>) return text;
      else {
        std::istringstream in(text);
        in.imbue(std::locale::classic());
        T value;
        if (!(in >> std::boolalpha >> value) || in.peek() != std::char_traits<char>::eof())
          throw Error(key + " = " + text + " is not of the type that was asked for");
        return value;
      }
    });
  }

 private:
  // The file, and the member in it if it is an archive.
  static std::pair<std::string, std::string> locate(const std::string& name) {
    const auto split = name.find(".npz/");
    if (split == name.npos) return {std::filesystem::path(name).extension() == ".npy" ? name : name + ".npy", ""};
    return {name.substr(0, split + 4), name.substr(split + 5) + ".npy"};
  }

  template <class Action>
  std::invoke_result_t<Action> naming(const std::string& name, Action action) const {
    try {
      return action();
    } catch (const Error& error) {
      const bool is_array = name != "parity.toml" && name.find(".npz/") == name.npos;
      throw Error((folder_ / (is_array ? locate(name).first : name)).string() + ": " + error.what());
    }
  }

  std::vector<std::string> settings_lines() const {
    std::vector<std::string> lines;
    std::ifstream file(folder_ / "parity.toml");
    for (std::string line; std::getline(file, line);) lines.push_back(line.rfind("\xef\xbb\xbf", 0) ? line : line.substr(3));
    return lines;
  }

  // The key's line, or else where the top-level settings end.
  static std::vector<std::string>::iterator find_setting(std::vector<std::string>& lines, const std::string& key) {
    return std::find_if(lines.begin(), lines.end(), [&](const std::string& line) {
      const auto equals = line.find('=');
      return detail::trim(line).rfind('[', 0) == 0 || (equals != line.npos && detail::trim(line.substr(0, equals)) == key);
    });
  }

  std::filesystem::path folder_;
  std::map<std::string, detail::Members> archives_;
};

}  // namespace parity

#endif  // TORCH_PARITY_H
