// A cache's `lengths` hold each item's length, then a flag that tells that an item had no room, and then each item's
// length before the last `extend`. The push constant `items` is their number.
#define OVERFLOW_FLAG lengths[p.items]
#define OLD_LENGTH(item) lengths[p.items + 1 + (item)]
