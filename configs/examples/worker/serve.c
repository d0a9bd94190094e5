/* The model of serve.py, for a little-endian machine. Build it with: cc -O2 serve.c -o serve -lm */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

int main(void) {
    const char *in = getenv("ZOAPMC_REQUESTS"), *out = getenv("ZOAPMC_REPLIES");
    FILE *requests = in ? fopen(in, "rb") : NULL, *replies = out ? fopen(out, "wb") : NULL;
    if (!requests || !replies) {
        fputs("This program is started by zoapmc.\n", stderr);
        return 1;
    }
    fputs("zoapmc1\n", replies);
    fflush(replies);

    uint32_t request[2]; /* rows, and values in each */
    while (fread(request, sizeof request, 1, requests) == 1) {
        uint32_t size = request[1], reply[2] = {size / 2 + 1, 0}; /* values, and 0 for real */
        double *depth = malloc(size * sizeof *depth);
        for (uint32_t row = 0; row < request[0]; row++) {
            if (!depth || fread(depth, sizeof *depth, size, requests) != size) return 1;
            fwrite(reply, sizeof reply, 1, replies);
            for (uint32_t station = 0; station < reply[0]; station++) {
                double gravity = 0;
                for (uint32_t i = 0; i < size; i++)
                    gravity -= 0.267 * log1p(pow(depth[i] / (100 * (i + 0.5 - 2.0 * station)), 2));
                fwrite(&gravity, sizeof gravity, 1, replies);
            }
            fflush(replies);
        }
        free(depth);
    }
    return 0;
}
