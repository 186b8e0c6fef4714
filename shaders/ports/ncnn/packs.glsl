// Names that follow FROM_PACK and TO_PACK, so that one source serves scalars and 4-vectors. Both default to
// qk_cross_pack1to4's.
#ifndef VKATTN_CROSS_PACKS
#define VKATTN_CROSS_PACKS

#define SIDE 8  // of a workgroup
// Unrolled reads of shared memory take software drivers a second to compile.
#define ALONG_TILE(i) [[dont_unroll]] for (int i = 0; i < SIDE; i++)

#ifndef FROM_PACK
#define FROM_PACK 1
#endif
#ifndef TO_PACK
#define TO_PACK 4
#endif

#if FROM_PACK == 4
#define FROM_INPUT(slot, name) INPUT4(slot, name)
#define from_load(name, at, size) load4(name, at, size)
#define from_afp afpvec4
#else
#define FROM_INPUT(slot, name) INPUT1(slot, name)
#define from_load(name, at, size) load1(name, at, size)
#define from_afp afp
#endif

#if TO_PACK == 4
#define TO_INPUT(slot, name) INPUT4(slot, name)
#define TO_OUTPUT(slot, name) OUTPUT4(slot, name)
#define to_load(name, at, size) load4(name, at, size)
#define to_store(name, at, size, value) store4(name, at, size, value)
#define to_afp afpvec4
#define to_float vec4
#else
#define TO_INPUT(slot, name) INPUT1(slot, name)
#define TO_OUTPUT(slot, name) OUTPUT1(slot, name)
#define to_load(name, at, size) load1(name, at, size)
#define to_store(name, at, size, value) store1(name, at, size, value)
#define to_afp afp
#define to_float float
#endif

#endif
