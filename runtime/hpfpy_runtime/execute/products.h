/* A matrix product, c = a b, of elements of so many `bytes`. */
#ifndef HP_PRODUCTS_H
#define HP_PRODUCTS_H

#include <stdint.h>

enum { ROWS, COLUMNS, INNER };
enum { FEW_ROWS = 6 };

typedef struct { const char *start; int64_t pitch; int transposed; } hp_matrix;
typedef struct { int64_t bytes, extents[3]; hp_matrix a, b, c; int is_complex; } hp_product;

__attribute__((visibility("hidden"))) void hp_multiply_few_rows(const hp_product *p);
/* Whether tiles are as fast as BLAS. If `is_upper`, only the upper triangle is wanted. */
__attribute__((visibility("hidden"))) int hp_suits_tiles(const hp_product *p, int is_upper);
/* Returns whether it did: not unless they suit, or if memory is lacking. */
__attribute__((visibility("hidden"))) int hp_multiply_by_tiles(const hp_product *p, int is_upper);

#endif
