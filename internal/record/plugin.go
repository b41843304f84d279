package record

import "time"

// Plugin is what is remembered of the device plugin's registration.
type Plugin struct {
	// The two sockets' times tell whether they are still the same ones.
	KubeletStarted time.Time  `json:"kubeletStarted,omitzero"`
	SocketCreated  time.Time  `json:"socketCreated,omitzero"`
	Registered     time.Time  `json:"registered,omitzero"`
	WasPaused      bool       `json:"wasPaused,omitempty"`
	UsesDRA        bool       `json:"usesDRA,omitempty"`
	Drops          []Uptime   `json:"drops,omitempty"`
	Gap            *OpenGap   `json:"gap,omitempty"`
	Ended          []EndedGap `json:"ended,omitempty"`
}

// An OpenGap is a time without a working plugin that has not ended.
type OpenGap struct {
	Began  Moment  `json:"began"`
	Excuse string  `json:"excuse,omitempty"`
	Drops  int     `json:"drops,omitempty"`
	Back   *Uptime `json:"back,omitempty"`
	Cause  string  `json:"cause,omitempty"` // once it is an alarm
	Detail string  `json:"detail,omitempty"`
}

// An EndedGap is one whose Events may still have to be written.
type EndedGap struct {
	Began  time.Time     `json:"began"`
	Ended  time.Time     `json:"ended"`
	Length time.Duration `json:"length"`
	AtMost bool          `json:"atMost,omitempty"`
	Cause  string        `json:"cause,omitempty"`
	Alarm  string        `json:"alarm,omitempty"`
	Drops  int           `json:"drops,omitempty"`
}

// An Offer is how the plugin's word on one GPU compares with its health.
type Offer struct {
	Most int `json:"most,omitempty"` // devices that the running plugin has offered of it
	// Release 0.1.0 stored a mismatch here, and not among the GPU's conditions.
	Mismatch string `json:"mismatch,omitempty"`
	Since    Moment `json:"since,omitzero"`
	Raised   bool   `json:"raised,omitempty"`
}
