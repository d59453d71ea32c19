/* Prints the slowest rank's median seconds for an in-place sum of BYTES, over CALLS calls. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static int by_size(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    int count = atoi(argv[1]) / 4, calls = atoi(argv[2]), rank;
    float *values = calloc(count, sizeof *values);
    double *seconds = calloc(calls, sizeof *seconds), slowest;
    for (int call = -calls / 10; call < calls; call++) {
        double began = MPI_Wtime();
        MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        if (call >= 0) seconds[call] = MPI_Wtime() - began;
    }
    qsort(seconds, calls, sizeof *seconds, by_size);
    MPI_Reduce(&seconds[calls / 2], &slowest, 1, MPI_DOUBLE, MPI_MAX, 0, MPI_COMM_WORLD);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 0) printf("%.9f\n", slowest);
    return MPI_Finalize();
}
