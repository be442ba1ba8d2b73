// An emulated device's memory. It ends where a page that cannot be touched begins.
#pragma once
#include <sys/mman.h>

#include <cstring>

constexpr size_t PAGE = 4096;

struct Guarded {
    size_t bytes, mapped_bytes;
    unsigned char *mapping, *start;

    Guarded(size_t bytes, int fill = 0xff) : bytes(bytes), mapped_bytes((bytes + 3 * PAGE - 1) / PAGE * PAGE) {
        mapping = (unsigned char*)mmap(nullptr, mapped_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        mprotect(mapping + PAGE, mapped_bytes - 2 * PAGE, PROT_READ | PROT_WRITE);
        start = mapping + mapped_bytes - PAGE - (bytes + 15) / 16 * 16;
        if (fill != 0) memset(start, fill, bytes);
    }

    Guarded(const Guarded&) = delete;
    ~Guarded() { munmap(mapping, mapped_bytes); }
};
