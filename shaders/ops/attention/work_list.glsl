// The work list: who does what when sequences differ in lengths that only the device knows. work_list.comp writes it.
// The including shader defines `uint work_word(uint index)`.
//
// It starts with an entry for each workgroup of a KV head, and then one for each query whose partial results are to be
// merged. An entry is two words: where its sequence is in the list, and which of the sequence's (block, split) pairs or
// queries it is. The host sizes the grid by a bound, so spare entries follow the real ones. Their first word is 0.

struct Sequence {
    uint item;
    uint first_query, end_query;  // the rows of Q that this dispatch has of it
    int query_origin;             // added to such a row, this gives the query's index in its sequence,
    int position;                 // and this its position
    int first_key, keys;          // the rows of K; with pages, they count from 0
    uint splits;
    uint first_block, first_record;  // as numbered over all sequences. A query has a partial result for each split
};
const uint SEQUENCE_WORDS = 10;

Sequence sequence_at(uint at) {
    return Sequence(work_word(at), work_word(at + 1), work_word(at + 2), int(work_word(at + 3)), int(work_word(at + 4)),
                    int(work_word(at + 5)), int(work_word(at + 6)), work_word(at + 7), work_word(at + 8),
                    work_word(at + 9));
}

uvec2 work_entry(uint entry) { return uvec2(work_word(2 * entry), work_word(2 * entry + 1)); }

uint record_of(Sequence sequence, uint query, uint split) {
    return sequence.first_record + (query - sequence.first_query) * sequence.splits + split;
}

// Of the keys from `first` to `first` + `count` that a dispatch takes, a sequence has .y. They start at its key .x,
// which is row .z of the K that is bound.
ivec3 keys_in_dispatch(Sequence sequence, int first, int count) {
    int begin = max(sequence.first_key, first), end = min(sequence.first_key + sequence.keys, first + count);
    return ivec3(begin - sequence.first_key, max(end - begin, 0), begin - first);
}
