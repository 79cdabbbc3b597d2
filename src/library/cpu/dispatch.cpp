#include "cpu/dispatch.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
#include <string_view>
#include <vector>

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "core/error.h"
#include "cpu/trial_product.h"

namespace plait::cpu {
namespace {

// What PLAIT_ISA may say.
constexpr std::array<std::string_view, 6> kCaps = {"portable", "neon",        "avx2",
                                                   "avx512",   "avx512_bf16", "amx"};

void add_word(std::string& list, std::string_view word) {
  list.append(list.empty() ? "" : " ").append(word);
}

#ifdef __x86_64__

struct Generation {
  unsigned family, model;
};

Generation generation() {
  unsigned signature = 0;
  unsigned unused = 0;
  __get_cpuid(1, &signature, &unused, &unused, &unused);
  return {(signature >> 8 & 0xf) + (signature >> 20 & 0xff),
          (signature >> 4 & 0xf) | (signature >> 12 & 0xf0)};
}

// That is so on a Zen 3, and we assume that it is on the later ones. Intel's cores call microcode.
bool has_fast_subnormals() {
  constexpr unsigned kZen3 = 0x19;
  return __builtin_cpu_is("amd") && generation().family >= kZen3;
}

std::string model_name() {
  std::array<std::array<unsigned, 4>, 4> words{};  // the last row ends the string
  for (unsigned part = 0; part < 3; ++part) {
    auto& [a, b, c, d] = words[part];
    __get_cpuid(0x80000002 + part, &a, &b, &c, &d);
  }
  std::string name = reinterpret_cast<const char*>(words.data());
  name.erase(name.find_last_not_of(' ') + 1).erase(0, name.find_first_not_of(' '));
  // Virtual machines often hide the product name, but not the generation.
  const auto [family, model] = generation();
  return name + " (family " + std::to_string(family) + ", model " + std::to_string(model) + ")";
}

// Some hypervisors show AMX's feature bits but no palette, and then the tile instructions fault.
bool has_tile_palette() {
  constexpr unsigned kTileLeaf = 0x1d;
  unsigned palettes = 0;
  unsigned tiles = 0;  // the bytes in a row, and above them how many tiles there are
  unsigned rows = 0;
  unsigned unused = 0;
  if (__get_cpuid_count(kTileLeaf, 0, &palettes, &unused, &unused, &unused) == 0 || palettes < 1)
    return false;
  __get_cpuid_count(kTileLeaf, 1, &unused, &tiles, &rows, &unused);
  return (tiles & 0xffff) >= 64 && tiles >> 16 >= 8 && (rows & 0xffff) >= 16;
}

constexpr int kTileData = 18;  // the tiles' number among the states that Linux saves

// Whether the CPU and Linux both have the tiles. This changes nothing in the process.
[[maybe_unused]] bool has_amx() {
  constexpr unsigned kBf16AndTiles = 1U << 22 | 1U << 24;
  constexpr int kGetSupportedStates = 0x1021;
  unsigned features = 0;
  unsigned unused = 0;
  uint64_t states = 0;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  return (features & kBf16AndTiles) == kBf16AndTiles && has_tile_palette() &&
         syscall(SYS_arch_prctl, kGetSupportedStates, &states) == 0 &&
         (states >> kTileData & 1) != 0;
}

[[maybe_unused]] bool ask_for_tiles() {
  constexpr int kRequestPermission = 0x1023;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

// The compiler's checks also ask whether the operating system saves the wide registers.
void add_levels(std::vector<Level>& levels, std::string& features) {
  const auto has = [&](std::string_view name, bool present) {
    if (present) add_word(features, name);
    return present;
  };
  unsigned extensions = 0;
  unsigned unused = 0;
  __get_cpuid(1, &unused, &unused, &extensions, &unused);
  __builtin_cpu_init();
  if (!has("avx2", __builtin_cpu_supports("avx2")) || !has("fma", __builtin_cpu_supports("fma")) ||
      !has("f16c", (extensions & bit_F16C) != 0)) {
    return;
  }
  levels.push_back({"avx2", avx2::kKernels, avx2::kProducts,
                    has_fast_subnormals() ? avx2::kBFloat16Product : BFloat16Product{}});
#ifdef PLAIT_AVX512
  if (!has("avx512f", __builtin_cpu_supports("avx512f")) ||
      !has("avx512bw", __builtin_cpu_supports("avx512bw")) ||
      !has("avx512dq", __builtin_cpu_supports("avx512dq")) ||
      !has("avx512vl", __builtin_cpu_supports("avx512vl"))) {
    return;
  }
  const bool has_vbmi = has("avx512vbmi", __builtin_cpu_supports("avx512vbmi"));
  const ProductKernels& products = has_vbmi ? avx512_vbmi::kProducts : avx512::kProducts;
  levels.push_back({"avx512", avx512::kKernels, products});
  if (!has("avx512_bf16", __builtin_cpu_supports("avx512bf16") && has_vbmi)) return;
  levels.push_back({"avx512_bf16", avx512::kKernels, products, avx512_bf16::kBFloat16Product});
#endif
#ifdef PLAIT_AMX
  if (has("amx_bf16", has_amx())) {
    levels.push_back({"amx", avx512::kKernels, products, amx::kBFloat16Product, [] {
                        return ask_for_tiles() &&
                               has_the_same_bits(amx::kBFloat16Product, avx512_vbmi::kProducts);
                      }});
  }
#endif
}

#elif defined(__aarch64__)

std::string model_name() { return "64-bit Arm"; }

void add_levels(std::vector<Level>& levels, std::string& features) {
  features = "neon";
  levels.push_back({"neon", neon::kKernels, neon::kProducts});
}

#else

std::string model_name() { return "unknown"; }
void add_levels(std::vector<Level>& /*levels*/, std::string& /*features*/) {}

#endif

auto read_cap() {
  const char* setting = std::getenv("PLAIT_ISA");
  if (setting == nullptr || *setting == '\0') return kCaps.end();
  std::string name = setting;
  for (char& letter : name) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  const auto* const cap = std::ranges::find(kCaps, name);
  core::require(cap != kCaps.end(), "PLAIT_ISA is '", setting,
                "'; expected portable, avx2, avx512, avx512_bf16, amx or neon");
  return cap;
}

Machine inspect() {
  std::vector<Level> levels = {{"portable", portable::kKernels, portable::kProducts}};
  std::string features;
  add_levels(levels, features);
  const auto* const cap = read_cap();
  std::string names;
  size_t allowed = 0;
  for (const Level& level : levels) {
    add_word(names, level.name);
    if (std::ranges::find(kCaps, level.name) <= cap) ++allowed;
  }
  return {model_name(), features, names, {std::move(levels), allowed}};
}

}  // namespace

Machine& machine() {
  static Machine& found = *new Machine(inspect());  // outlives static destructors
  return found;
}

}  // namespace plait::cpu
