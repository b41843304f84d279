// What is the same on each architecture.

#define STDERR           2
#define SIGKILL          9
#define SIGCHLD          17
#define PR_SET_PDEATHSIG 1

// The first letters of a word, read as one little-endian number.
#define LETTERS_GO   0x4f47
#define LETTERS_chec 0x63656863
#define LETTERS_inst 0x74736e69

// Both start as zeros, which in a struct sigaction mean SIG_DFL.
GLOBL defaultAction<>(SB), NOPTR, $32
GLOBL waitStatus<>(SB), NOPTR, $4
