package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"regexp"

	"github.com/spf13/cobra"

	"github.com/gpuwitness/gpuwitness/internal/display"
	"github.com/gpuwitness/gpuwitness/internal/scan"
)

var driverVersion = regexp.MustCompile(`^(\d{3,4}(\.\d+)*)?$`)

func newScanCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "scan FILE|-",
		Short: "Find and explain the GPU faults in a saved log",
		Long: "Find and explain the GPU faults in a saved log: dmesg, journalctl, syslog, Talos,\n" +
			"/dev/kmsg records or nvidia-bug-report.log.gz. It exits 0 if it could read the log.",
		Example: "  sudo dmesg | gpuwitness scan -\n  gpuwitness scan -o json nvidia-bug-report.log.gz",
		Args:    oneArgument("the log's file, or - for standard input"),
	}
	output, loadPolicy := addOutputFlag(cmd, "text"), addPolicyFlag(cmd)
	version := cmd.Flags().String("driver-version", "", "the driver's `version`, for NVLink 5 errors (default: from the log)")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if !driverVersion.MatchString(*version) {
			return fmt.Errorf("--driver-version: %q is not a version such as 570.158.01", *version)
		}
		policy, err := loadPolicy()
		if err != nil {
			return err
		}
		err = scanPath(cmd, args[0], scan.Options{Policy: policy, DriverVersion: *version}, output.isJSON())
		if pathErr, ok := errors.AsType[*fs.PathError](err); ok && pathErr.Op != "write" {
			return fmt.Errorf("cannot read %s: %w; name a log's file, or - for standard input", args[0], pathErr.Err)
		}
		return err
	}
	return cmd
}

func scanPath(cmd *cobra.Command, path string, options scan.Options, asJSON bool) error {
	input, name := cmd.InOrStdin(), "standard input"
	if path != "-" {
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		defer file.Close()
		input, name = file, path
	}
	return display.Scan(cmd.OutOrStdout(), cmd.ErrOrStderr(), name, input, options, asJSON)
}
