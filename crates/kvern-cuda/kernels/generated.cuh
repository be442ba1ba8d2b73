// Written by the test in `src/header.rs`. Do not edit it.
#pragma once

constexpr u32 PAGE_TOKENS = 128;
constexpr u32 SINK_TOKENS = 4;
constexpr u32 BLOCK_TOKENS = 4;
constexpr u32 PAGE_BLOCKS = 32;
constexpr u32 STRIP_COLUMNS = 32;
constexpr u32 MAX_HEAD_SIZE = 512;
constexpr u32 TRIALS = 6;
constexpr u32 TILE_ROWS = 16;
constexpr u32 TILE_COLUMNS = 256;
constexpr u32 MAX_TARGETS = 4;
constexpr u32 RING_DEPTH = 2;
constexpr u32 MAX_EXPERTS = 1024;
constexpr u32 FEW_TOKENS = 16;
constexpr u32 MAX_SEALED_LAYERS = 32;
constexpr u32 MAX_TOP_K = 128;
constexpr u32 MAX_TAPS = 8;
constexpr float MAX_MAGNITUDE = 1.0737418e9f;
constexpr float GELU_LINEAR = 1.5957692e0f;
constexpr float GELU_CUBIC = 7.1354814e-2f;
constexpr float CLAMPED_SLOPE = 1.702e0f;
constexpr float LEAST_SCORE_SUM = 1e-20f;
constexpr float LEAST_MATCH = 1e-6f;

// The levels of the IQ4 types plus 128, four in each word.
constexpr u32 IQ4_BYTES_0 = 0x3f2d1801;
constexpr u32 IQ4_BYTES_1 = 0x766a5d4f;
constexpr u32 IQ4_BYTES_2 = 0xa6998d81;
constexpr u32 IQ4_BYTES_3 = 0xf1d9c5b5;

enum GgufType : u32 {
    F32 = 0,
    F16 = 1,
    BF16 = 30,
    Q8_0 = 8,
    Q4_0 = 2,
    Q4_1 = 3,
    Q5_0 = 6,
    Q5_1 = 7,
    Q2_K = 10,
    Q3_K = 11,
    Q4_K = 12,
    Q5_K = 13,
    Q6_K = 14,
    IQ4_NL = 20,
    IQ4_XS = 23,
    IQ3_S = 21,
    IQ3_XXS = 18,
    IQ2_S = 22,
    IQ2_XS = 17,
    IQ2_XXS = 16,
    IQ1_S = 19,
    IQ1_M = 29,
    MXFP4 = 39,
    NVFP4 = 40,
    Q2_0 = 42,
    Q1_0 = 41,
};

enum Codes : u32 {
    PLAIN = 0,
    BFLOAT = 1,
    NON_LINEAR = 2,
    FP4 = 3,
    SIGNED_GRID = 4,
    OFFSET_GRID = 5,
    SIGNS = 6,
};

enum Scaling : u32 {
    UNSCALED = 0,
    HALVES = 1,
    BYTES = 2,
    SIX_BITS = 3,
    NIBBLES = 4,
    ODD_NIBBLES = 5,
    EXPONENTS = 6,
    E4M3 = 7,
};

enum Finish : u32 {
    STORE = 0,
    ADD = 1,
    GATE_PAIRS = 2,
    GATE_HELD = 3,
};

enum GateKind : u32 {
    SILU_GATE = 0,
    GELU_GATE = 1,
    CLAMPED_GATE = 2,
};

enum Activation : u32 {
    IDENTITY = 0,
    SILU = 1,
    GELU = 2,
    SIGMOID = 3,
    TANH = 4,
    DECAY = 5,
    COMPLEMENT = 6,
};

enum Family : u32 {
    DENSE = 0,
    BLOCKS = 1,
    SEALED = 2,
};

enum StreamStep : u32 {
    READ_STREAMS = 0,
    ADD_ROW = 1,
    SPREAD_ROW = 2,
};

enum ScaleRule : u32 {
    ABS_MAX = 0,
    SIGNED_MAX = 1,
    RMS = 2,
    LENGTH = 3,
    POLAR = 4,
};
