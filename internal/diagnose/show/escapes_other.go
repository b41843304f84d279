//go:build !windows

package show

import "os"

func takesEscapes(*os.File) bool { return true }
