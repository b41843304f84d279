//go:build deploy

package deploy

import (
	"crypto/sha256"
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

const (
	// Not the checkout's version, so that whatever fails to follow VERSION shows.
	candidate = "9.8.7-rc.1"
	// Every other platform would take minutes to compile.
	thisPlatform = "linux/" + runtime.GOARCH
	archiveTail  = "_" + candidate + "_linux_" + runtime.GOARCH
)

func makeDist(t *testing.T, variables ...string) (dist string) {
	t.Helper()
	dist = t.TempDir()
	runIn(t, checkout, "make", append([]string{"dist", "DIST=" + dist, "VERSION=" + candidate, "NODE_PLATFORMS=" + thisPlatform}, variables...)...)
	return dist
}

// unpack returns the archive's directory, unpacked outside the checkout.
func unpack(t *testing.T, dist, name string) string {
	t.Helper()
	dir := t.TempDir()
	runIn(t, dir, "tar", "-xzf", filepath.Join(dist, name+".tar.gz"))
	return filepath.Join(dir, name)
}

func wantText(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("want %q in:\n%s", part, text)
		}
	}
}

func TestReleaseWorksOutsideTheCheckout(t *testing.T) {
	dist := makeDist(t, "PLUGIN_PLATFORMS="+thisPlatform, "RELEASE_URL=https://example.com/a&b/")
	node, plugin := unpack(t, dist, "gpuwitness"+archiveTail), unpack(t, dist, "kubectl-gpuwitness"+archiveTail)

	t.Run("every file has its checksum", func(t *testing.T) {
		wantText(t, runIn(t, dist, "sha256sum", "--check", "SHA256SUMS"), "gpuwitness-"+candidate+".tgz: OK", "krew/gpuwitness.yaml: OK",
			"\ngpuwitness"+archiveTail+".tar.gz: OK", "kubectl-gpuwitness"+archiveTail+".tar.gz: OK")
	})
	t.Run("everything names the version", func(t *testing.T) {
		wantText(t, runIn(t, node, "bin/gpuwitness", "version"), candidate)
		wantText(t, runIn(t, node, "bin/gpuwitness-probe", "version"), candidate)
		wantText(t, runIn(t, plugin, "./kubectl-gpuwitness", "--version"), candidate)
		image := "gpuwitness:" + candidate
		wantText(t, runIn(t, dist, "helm", "template", "gpuwitness-"+candidate+".tgz"), image)
		wantText(t, runIn(t, node, "helm", "template", "deploy/chart"), image)
		wantText(t, textOf(t, node, "deploy/gpuwitness.yaml"), image)
		wantText(t, textOf(t, node, "README.md"), image, "--platform "+thisPlatform)
	})
	t.Run("the archives carry the licence", func(t *testing.T) {
		wantText(t, textOf(t, node, "LICENSE"), "Apache License")
		wantText(t, textOf(t, plugin, "LICENSE"), "Apache License")
	})
	t.Run("the README's steps trace a fault to its container", func(t *testing.T) { followNodeReadme(t, node) })
	t.Run("the helper completes the plugin's commands", func(t *testing.T) {
		t.Setenv("PATH", plugin+":"+os.Getenv("PATH"))
		wantText(t, runIn(t, dist, "kubectl_complete-gpuwitness", "wh"), "why")
	})
	t.Run("Helm takes the plugin as a post-renderer", func(t *testing.T) {
		t.Setenv("PATH", plugin+":"+os.Getenv("PATH"))
		t.Setenv("HELM_DATA_HOME", t.TempDir())
		chart := filepath.Join(t.TempDir(), "server")
		runIn(t, node, "helm", "create", chart)
		runIn(t, node, "helm", "plugin", "install", "deploy/recipes/helm-plugin")
		wantText(t, runIn(t, node, "helm", "template", chart, `--set=resources.limits.nvidia\.com/gpu=1`,
			"--post-renderer=gpuwitness", "--post-renderer-args=--readiness"),
			`live, --also-timeout, 5s, --also, "http://:80/"`, `ready, --also-timeout, 5s, --also, "http://:80/"`, "gpuwitness:"+candidate)
	})
	t.Run("krew is told of the archive", func(t *testing.T) {
		manifest := parseAs[struct {
			Spec struct {
				Version   string
				Platforms []struct{ URI, SHA256, Bin string }
			}
		}](t, textOf(t, dist, "krew/gpuwitness.yaml")).Spec
		archive := filepath.Base(plugin) + ".tar.gz"
		want := fmt.Sprintf("{v%s [{https://example.com/a&b/%s %x kubectl-gpuwitness}]}", candidate, archive, sha256.Sum256([]byte(textOf(t, dist, archive))))
		if got := fmt.Sprint(manifest); got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	})
	t.Run("a second build has the same bytes", func(t *testing.T) {
		again := textOf(t, makeDist(t, "PLUGIN_PLATFORMS="), "SHA256SUMS")
		wantText(t, textOf(t, dist, "SHA256SUMS"), strings.SplitAfter(again, "\n")...)
	})
}

// followNodeReadme runs the README's commands for one node, on a simulated one.
func followNodeReadme(t *testing.T, dir string) {
	t.Helper()
	commands := regexp.MustCompile(`(?m)^(?:sudo (?:dmesg \| )?)?(bin/.+)$`).FindAllStringSubmatch(textOf(t, dir, "README.md"), -1)
	node := simnode.ForTest(t, simnode.Options{GPUs: 2, LogFile: true})
	pid := admitHolder(t, node, "serving", "chat", 1)
	agent := startAgentOn(t, node, dir, strings.Fields(commands[0][1])...)
	t.Setenv("GPUWITNESS_HOST", agent.address)

	noError(t, node.Raise(simnode.Xid{GPU: 1, Code: 31, PID: pid}))
	awaitNoError(t, func() error {
		probe := exec.CommandContext(t.Context(), filepath.Join(dir, "bin/gpuwitness-probe"), "live",
			"--namespace=serving", "--pod=chat", "--container=main", "--age=3600")
		if said, _ := probe.CombinedOutput(); probe.ProcessState.ExitCode() != 1 {
			return errors.New("the probe does not fail: " + string(said))
		}
		return nil
	})
	wants := []string{"serving/chat/main", "serving/chat/main (culprit)", "Xid 31", "fallen off the bus"}
	if len(commands) != 1+len(wants) {
		t.Fatalf("the README has other commands: %q", commands)
	}
	for i, want := range wants {
		wantText(t, runIn(t, dir, "sh", "-c", commands[1+i][1]+` <"$0"`, node.Kmsg()), want)
	}
}

func TestReleaseCrossCompilesTheDriverAndTheProbe(t *testing.T) {
	t.Parallel()
	arch, machine := "arm64", elf.EM_AARCH64
	if runtime.GOARCH == arch {
		arch, machine = "amd64", elf.EM_X86_64
	}
	bin := t.TempDir()
	runIn(t, checkout, "make", "build-node", "ARCH="+arch, "BIN="+bin, "STATIC_PROGRAMS=gpuwitness-probe")
	// A driver built without cgo would be a static stub.
	for program, wantStatic := range map[string]bool{"gpuwitness-probe": true, "gpuwitness-driver": false} {
		file, err := elf.Open(filepath.Join(bin, program))
		noError(t, err)
		if isStatic := file.Section(".interp") == nil; file.Machine != machine || isStatic != wantStatic {
			t.Errorf("%s is for %s, and static is %t", program, file.Machine, isStatic)
		}
		noError(t, file.Close())
	}
}

func TestReleaseIsRefusedBeforeAnythingIsBuilt(t *testing.T) {
	t.Parallel()
	for variable, want := range map[string]string{
		"VERSION=v1.2":                 "VERSION=v1.2: Helm, krew and image tags need a form such as 1.2.3",
		"RELEASE_URL=example.com":      "RELEASE_URL=example.com is not an http or https URL",
		"NODE_PLATFORMS=darwin/arm64":  "NODE_PLATFORMS has darwin/arm64",
		"NODE_PLATFORMS=linux/riscv64": "the node programs build for amd64 and arm64",
		"PLUGIN_PLATFORMS=macos/arm64": "PLUGIN_PLATFORMS has macos/arm64",
		"CROSS_CC=missing-gcc":         "needs the C cross compiler missing-gcc. On Debian: apt-get install gcc-",
	} {
		dist := filepath.Join(t.TempDir(), "dist")
		said, err := exec.CommandContext(t.Context(), "make", "-s", "-C", checkout, "dist", "DIST="+dist, variable).CombinedOutput()
		wantText(t, string(said), want)
		if _, missing := os.Stat(dist); err == nil || missing == nil {
			t.Errorf("with %s, make says %v and the directory %v", variable, err, missing)
		}
	}
}

// The repository is made from the working tree, so that uncommitted work is
// tested, and a needed file that git ignores is missed.
func TestReleaseByGitCloneRunsTheDemo(t *testing.T) {
	t.Parallel()
	repository, clone := t.TempDir(), t.TempDir()
	git := func(args ...string) {
		t.Helper()
		runIn(t, checkout, "git", append([]string{"--git-dir", repository, "--work-tree=."}, args...)...)
	}
	runIn(t, repository, "git", "init", "--bare")
	git("add", "--all")
	git("-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "--no-gpg-sign", "--no-verify", "--message=Test")
	runIn(t, clone, "git", "clone", "file://"+repository, ".")
	wantText(t, runIn(t, clone, "make", "demo"), "Xid 31", "(culprit)", "Xid 79", "(victim)")
}

func TestReleaseByGoInstallHasThisVersion(t *testing.T) {
	bin := t.TempDir()
	runIn(t, checkout, "env", "GOBIN="+bin, "go", "install", "./cmd/...")
	chart := parseAs[struct{ Version, AppVersion string }](t, textOf(t, checkout, "deploy/chart/Chart.yaml"))
	if chart.Version != chart.AppVersion {
		t.Errorf("the chart is %+v", chart)
	}
	wantText(t, runIn(t, checkout, "make", "--dry-run", "image"), "--tag gpuwitness:"+chart.Version+" ")
	wantText(t, runIn(t, bin, "./gpuwitness", "version"), " "+chart.Version+"\n")
	wantText(t, runIn(t, bin, "./gpuwitness-probe", "version"), " "+chart.Version+"\n")
	wantText(t, runIn(t, bin, "./kubectl-gpuwitness", "--version"), " "+chart.Version+"\n")
	_, err := os.Stat(filepath.Join(bin, "gpuwitness-driver"))
	noError(t, err)
}

func TestReleaseCheckForVulnerabilitiesSaysWhenItIsSkipped(t *testing.T) {
	t.Parallel()
	for required, wantFailure := range map[string]bool{"": false, "1": true} {
		said, err := exec.CommandContext(t.Context(), "make", "-s", "-C", checkout, "vuln",
			"VULN_DATABASE=file://"+t.TempDir(), "VULN_REQUIRED="+required).CombinedOutput()
		wantText(t, string(said), "SKIPPED, nothing was checked")
		if (err != nil) != wantFailure {
			t.Errorf("with VULN_REQUIRED=%s, make says %v", required, err)
		}
	}
}
