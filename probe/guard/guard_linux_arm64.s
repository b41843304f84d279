#include "go_asm.h"
#include "textflag.h"

#define SYS_write        64
#define SYS_exit_group   94
#define SYS_rt_sigaction 134
#define SYS_prctl        167
#define SYS_clone        220
#define SYS_wait4        260

#include "guard.h"

// This follows guard_linux_amd64.s step by step, which has the comments.
TEXT gpuwitness_guard(SB), NOSPLIT|NOFRAME, $0
	MOVD $1, R0
	MOVB R0, ·isGuarded(SB)

	MOVD 0(RSP), R0
	ADD  $16, RSP, R1
	ADD  R0<<3, R1

hide:
	MOVD.P 8(R1), R0
	CBZ    R0, fork
	MOVHU  (R0), R2
	CMPW   $LETTERS_GO, R2
	BNE    hide
	MOVD   $'~', R2
	MOVB   R2, (R0)
	B      hide

fork:
	MOVD $SIGCHLD, R0
	MOVD $defaultAction<>(SB), R1
	MOVD $0, R2
	MOVD $8, R3
	MOVD $SYS_rt_sigaction, R8
	SVC

	MOVD $SIGCHLD, R0
	MOVD $0, R1
	MOVD $SYS_clone, R8
	SVC
	CMP  $0, R0
	BLT  crashed
	BGT  wait

	MOVD $PR_SET_PDEATHSIG, R0
	MOVD $SIGKILL, R1
	MOVD $SYS_prctl, R8
	SVC
	B    _rt0_arm64_linux(SB)

wait:
	MOVD $waitStatus<>(SB), R1
	MOVD $0, R2
	MOVD $0, R3
	MOVD $SYS_wait4, R8
	SVC

	MOVBU waitStatus<>+1(SB), R0
	SUBS  $const_statusOffset, R0
	BGE   exit

crashed:
	MOVD $STDERR, R0
	MOVD ·complaint+0(SB), R1
	MOVD ·complaint+8(SB), R2
	MOVD $SYS_write, R8
	SVC

	MOVD  $1, R0
	MOVD  16(RSP), R1
	CBZ   R1, exit
	MOVWU (R1), R1
	CMPW  $LETTERS_chec, R1
	BEQ   exit
	CMPW  $LETTERS_inst, R1
	BEQ   exit
	MOVD  $0, R0

exit:
	MOVD $SYS_exit_group, R8
	SVC
	UNDEF
