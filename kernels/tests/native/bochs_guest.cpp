// Runs on a bare emulated machine: loads the kernels' shared library, and serves calls to its
// AVX-512 code. bochs.py puts each request on the disk, and reads the answer out of memory.
#include <elf.h>

#include <cstddef>
#include <cstdint>

#include "protocol.h"

using namespace fewbits;
using u64 = std::uint64_t;

extern "C" void* memcpy(void* to, const void* from, std::size_t size) {
  void* next = to;
  std::size_t words = size / 8, bytes = size % 8;
  asm volatile("rep movsq" : "+D"(next), "+S"(from), "+c"(words) : : "memory");
  asm volatile("rep movsb" : "+D"(next), "+S"(from), "+c"(bytes) : : "memory");
  return to;
}

extern "C" void* memset(void* to, int byte, std::size_t size) {
  void* next = to;
  asm volatile("rep stosb" : "+D"(next), "+c"(size) : "a"(byte) : "memory");
  return to;
}

namespace {

// The stack ends where the library starts. bochs.py knows where the answer is.
u8* const kLibrary = reinterpret_cast<u8*>(8 << 20);
u8* const kAnswer = reinterpret_cast<u8*>(64 << 20);
u8* const kRequest = reinterpret_cast<u8*>(128 << 20);
u8* const kHeap = reinterpret_cast<u8*>(192 << 20);
constexpr u64 kUnmapped = 1 << 30;
u8* heap_end;

u8* allocate(i64 size) {
  u8* const start = heap_end;
  heap_end += (size + 63) / 64 * 64;
  return start;
}
void deallocate() {}

void write_port(u16 port, u8 value) { asm volatile("outb %0, %1" : : "a"(value), "d"(port)); }

// ATA's READ SECTORS, on the first disk.
void read_sectors(u32 first, u32 count) {
  write_port(0x1f6, 0xe0);
  write_port(0x1f2, u8(count));
  for (int i = 0; i < 3; ++i) write_port(0x1f3 + i, u8(first >> 8 * i));
  write_port(0x1f7, 0x20);
  for (u8* to = kRequest + 512 * first; count > 0; --count) {
    for (u8 status = 0; (status & 0x88) != 0x08;) {
      asm volatile("inb %1, %0" : "=a"(status) : "d"(u16(0x1f7)));
    }
    std::size_t words = 256;
    asm volatile("rep insw" : "+D"(to), "+c"(words) : "d"(u16(0x1f0)) : "memory");
  }
}

// Bochs's debugger stops at this instruction. The first sector holds the count of those after it.
const u8* await_request() {
  asm volatile("xchg %%bx, %%bx" : : : "memory");
  read_sectors(0, 1);
  const u32 count = *reinterpret_cast<u32*>(kRequest);
  for (u32 done = 0; done < count; done += 128) read_sectors(1 + done, min(128u, count - done));
  return kRequest + 512;
}

bool starts_with(const char* name, const char* prefix) {
  while (*prefix != 0 && *name == *prefix) ++name, ++prefix;
  return *prefix == 0;
}

// What the kernels call outside the library. Anything else faults.
u64 imported(const char* name) {
  if (starts_with(name, "memcpy") || starts_with(name, "__memcpy_chk")) return u64(memcpy);
  if (starts_with(name, "memset") || starts_with(name, "__memset_chk")) return u64(memset);
  if (starts_with(name, "_Znwm")) return u64(allocate);
  if (starts_with(name, "_ZdlPv")) return u64(deallocate);
  return kUnmapped;
}

using Entry = void (*)(const Call&);

Entry load(const u8* file) {
  const auto& header = *reinterpret_cast<const Elf64_Ehdr*>(file);
  const auto* segments = reinterpret_cast<const Elf64_Phdr*>(file + header.e_phoff);
  for (const auto* at = segments; at < segments + header.e_phnum; ++at) {
    if (at->p_type == PT_LOAD) memcpy(kLibrary + at->p_vaddr, file + at->p_offset, at->p_filesz);
  }
  Entry entry = Entry(kUnmapped);
  const auto* sections = reinterpret_cast<const Elf64_Shdr*>(file + header.e_shoff);
  for (const auto* at = sections; at < sections + header.e_shnum; ++at) {
    if (at->sh_type != SHT_RELA) continue;
    const Elf64_Shdr& table = sections[at->sh_link];
    const auto* symbols = reinterpret_cast<const Elf64_Sym*>(file + table.sh_offset);
    const auto* names = reinterpret_cast<const char*>(file + sections[table.sh_link].sh_offset);
    const auto* relocations = reinterpret_cast<const Elf64_Rela*>(file + at->sh_offset);
    for (u64 i = 0; i < at->sh_size / sizeof *relocations; ++i) {
      const Elf64_Rela& relocation = relocations[i];
      const Elf64_Sym& symbol = symbols[ELF64_R_SYM(relocation.r_info)];
      const char* name = names + symbol.st_name;
      const bool inside = symbol.st_shndx != SHN_UNDEF || &symbol == symbols;
      const u64 address = inside ? u64(kLibrary) + symbol.st_value : imported(name);
      *reinterpret_cast<u64*>(kLibrary + relocation.r_offset) = address + relocation.r_addend;
    }
    for (const auto* symbol = symbols; symbol < symbols + table.sh_size / sizeof *symbol;
         ++symbol) {
      const bool found = starts_with(names + symbol->st_name, "_ZN7fewbits10run_avx512");
      if (found) entry = Entry(kLibrary + symbol->st_value);
    }
  }
  return entry;
}

}  // namespace

extern "C" void serve() {
  const Entry run_avx512 = load(await_request());
  for (;;) {
    const u8* request = await_request();
    u8* answer = kAnswer;
    heap_end = kHeap;
    serve_call([&](void* to, i64 size) { memcpy(to, request, size), request += size; }, allocate,
               run_avx512,
               [&](const void* from, i64 size) { memcpy(answer, from, size), answer += size; });
  }
}
