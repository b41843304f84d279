// Package podresources reports who holds which GPU or NIC, and which container a
// process is in.
//
// It serves package agent, and speaks in that package's internal types.
package podresources

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	api "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/pace"
)

const (
	callTimeout   = 5 * time.Second
	largestAnswer = 16 << 20
	// settleTime is how long after it starts a kubelet may leave pods out of its answers.
	settleTime = 5 * time.Second
)

// A Kubelet is the source that polls the kubelet's podresources socket.
type Kubelet struct {
	Pace *pace.Pace

	socket, pluginsDir, checkpoint string

	nudged  chan struct{}
	limiter *rate.Limiter // all of a node's clients share 100 calls a second

	previous model.Allocations
	// nics is from the latest answer, and reportedNICs from the last that changed it.
	nics, reportedNICs model.NICClaims
	// resources holds those that GPUs were offered under, which can have any name.
	resources map[string]bool
	// settlesAt is when the kubelet's answers can be taken as complete again.
	settlesAt     model.Uptime
	wasEmpty      bool
	socketCreated time.Time // when the socket of the last kubelet to answer was created
}

// NewKubelet returns a source for the kubelet with these two directories.
func NewKubelet(podResourcesDir, devicePluginsDir string) *Kubelet {
	return &Kubelet{
		socket:     filepath.Join(podResourcesDir, "kubelet.sock"),
		pluginsDir: devicePluginsDir,
		checkpoint: filepath.Join(devicePluginsDir, "kubelet_internal_checkpoint"),
		resources:  map[string]bool{},
		nudged:     make(chan struct{}, 1),
		limiter:    rate.NewLimiter(4, 8),
	}
}

// Nudge asks for a poll now. It never blocks.
func (k *Kubelet) Nudge() { pace.Nudge(k.nudged) }

// Watch reports allocations until the kubelet stops answering or ctx ends.
func (k *Kubelet) Watch(ctx context.Context, report func(model.Observation)) error {
	if _, err := os.Stat(k.socket); err != nil {
		return k.explain(err)
	}
	conn, err := grpc.NewClient("unix:"+k.socket, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(largestAnswer)))
	if err != nil {
		return k.explain(err)
	}
	defer conn.Close()
	client := api.NewPodResourcesListerClient(conn)

	var sameUntil model.Uptime
	for isUp := false; k.limiter.Wait(ctx) == nil; {
		before := k.writeTimes()
		allocations, err := k.poll(ctx, client)
		switch {
		case status.Code(err) == codes.ResourceExhausted && !isTooLarge(err) && isUp: // other clients are busy
		case err != nil:
			return k.explain(err)
		default:
			allocations.SameUntil = sameUntil
			report(allocations)
			if !slices.Equal(k.nics, k.reportedNICs) {
				k.reportedNICs = k.nics
				report(k.nics)
			}
			if !isUp {
				isUp = true
				report(model.SourceStatus{Source: model.PodResources, State: model.SourceOK})
			}
		}
		sameUntil = max(sameUntil, k.rest(ctx, before, err == nil)) // a refusal takes nothing back
	}
	return nil
}

func (k *Kubelet) poll(ctx context.Context, client api.PodResourcesListerClient) (model.Allocations, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	answer := model.Allocations{Asked: clock.Uptime()}
	started := k.started()
	listed, err := client.List(ctx, &api.ListPodResourcesRequest{})
	if err != nil {
		return answer, err
	}
	answer.Claims = claimsIn(listed.GetPodResources())
	addPodUIDs(answer.Claims, k.checkpoint)
	// Without this second answer, only the plugin and its offers go unknown.
	if allocatable, err := client.GetAllocatableResources(ctx, &api.AllocatableResourcesRequest{}); err == nil {
		answer.Offered = append([]model.DeviceID{}, pluginDevices(allocatable.GetDevices())...)
		answer.Registration = k.observe(ctx, started, answer.Offered, listed.GetPodResources())
	}

	k.noticeRestart(answer.Asked)
	isEmpty := len(listed.GetPodResources()) == 0
	if isEmpty && !k.wasEmpty {
		k.settlesAt = answer.Asked + settleTime
	}
	k.wasEmpty = isEmpty
	if answer.Asked < k.settlesAt {
		answer = k.fillGaps(answer)
		answer.MayBeShort = true
	}
	if nics := nicClaimsIn(listed.GetPodResources()); !answer.MayBeShort || len(nics) >= len(k.nics) {
		k.nics = nics
	}
	k.previous = answer
	return answer, nil
}

// noticeRestart gives a new kubelet time to settle. It checks the socket's age, since
// gRPC reconnects without saying so.
func (k *Kubelet) noticeRestart(asked model.Uptime) {
	socket, err := os.Stat(k.socket)
	if err != nil || socket.ModTime().Equal(k.socketCreated) {
		return
	}
	wait := settleTime
	if k.socketCreated.IsZero() { // the agent has just started, and the kubelet may have settled long ago
		wait -= max(time.Since(socket.ModTime()), 0)
	}
	k.socketCreated, k.settlesAt = socket.ModTime(), asked+wait
}

// fillGaps puts back what a kubelet that may still be starting has left out.
func (k *Kubelet) fillGaps(answer model.Allocations) model.Allocations {
	devices, containers := map[model.DeviceID]bool{}, map[string]bool{}
	for _, listed := range answer.Claims {
		devices[listed.Device], containers[listed.Container.String()] = true, true
	}
	for _, before := range k.previous.Claims {
		if !devices[before.Device] && !containers[before.Container.String()] {
			answer.Claims = append(answer.Claims, before)
		}
	}
	if len(answer.Offered) == 0 {
		answer.Offered = nil
	}
	return answer
}

// isTooLarge reads gRPC's message, since a busy kubelet answers with the same code.
func isTooLarge(err error) bool {
	return strings.Contains(status.Convert(err).Message(), "larger than max")
}

func (k *Kubelet) explain(err error) error {
	switch {
	case isTooLarge(err):
		return fmt.Errorf("the kubelet's list of pods and devices is over the limit of %d MiB: offer fewer replicas of each GPU", largestAnswer>>20)
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("%s does not exist: unless the kubelet is restarting, "+
			"mount its pod-resources directory and name it with --pod-resources-dir", k.socket)
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("%s may not be opened: run the agent as root", k.socket)
	default:
		return fmt.Errorf("the kubelet does not answer on %s (%s): check that it runs, and that the agent is root",
			k.socket, status.Convert(err).Message())
	}
}
