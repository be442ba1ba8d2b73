// What the emulated driver hands to a kernel's library.
#pragma once
#include <cstddef>
#include <map>
#include <string>

struct Dimensions {
    unsigned x, y, z;
};

namespace emulator {

struct Launch {
    Dimensions grid, block;
    const void* parameters;
    size_t parameter_bytes;
    unsigned char* shared;
    size_t shared_bytes;
    const std::map<std::string, unsigned>* constants;
};

// Each library's `run_kernel`. It returns what went wrong, or null.
using RunKernel = const char* (*)(const Launch&);

}  // namespace emulator
