// A user's score_mod. Only the variants that define SCORE_MOD have it, since its program slows a driver's compiler.

#ifdef SCORE_MOD
uint program_header(uint word) { return parameters.packed_tables[word]; }
uint program_table(uint index) { return table_word(TABLE_SCORE_MOD, index); }
#define PROGRAM_HAS_TABLES
#include "program.glsl"

float score_mod(float score, Row row, int key_index) {
    uint inputs[MOST_INPUTS];
    REPEAT(i, MOST_INPUTS) inputs[i] = 0;
    inputs[0] = floatBitsToUint(score);
    inputs[1] = parameters.first_item + row.item;
    inputs[2] = parameters.first_head + row.head;
    inputs[3] = row.query + uint(query_origin);
    inputs[4] = uint(first_key + key_index);
    return uintBitsToFloat(run_program(inputs));
}
#else
float score_mod(float score, Row row, int key_index) { return score; }
#endif
