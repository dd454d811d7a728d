package planfile

import (
	"go.yaml.in/yaml/v4"

	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// This file reads the form of the keys cluster and framework. Either may be just a preset's name.

func (r *specReader) intoText(into *string) func(*yaml.Node) {
	return func(n *yaml.Node) { *into = r.text(n) }
}

func (r *specReader) intoNumber(into **float64) func(*yaml.Node) {
	return func(n *yaml.Node) { *into = new(r.number(n)) }
}

func (r *specReader) intoBoolean(into **bool) func(*yaml.Node) {
	return func(n *yaml.Node) { *into = new(r.boolean(n)) }
}

func (r *specReader) cluster(n *yaml.Node) {
	c := &distattrv1.Cluster{}
	r.spec.Cluster = c
	if n.Kind == yaml.ScalarNode {
		c.Gpu = n.Value
		return
	}
	r.fields(n, "cluster", readers{
		"gpu":                   r.intoText(&c.Gpu),
		"gpus_per_node":         func(n *yaml.Node) { c.GpusPerNode = new(r.int32(n)) },
		"memory":                r.intoText(&c.Memory),
		"flops":                 r.intoText(&c.Flops),
		"power":                 r.intoText(&c.Power),
		"memory_rate":           r.intoText(&c.MemoryRate),
		"nvlink":                r.intoText(&c.Nvlink),
		"network":               r.intoText(&c.Network),
		"product_efficiency":    r.intoNumber(&c.ProductEfficiency),
		"attention_efficiency":  r.intoNumber(&c.AttentionEfficiency),
		"memory_efficiency":     r.intoNumber(&c.MemoryEfficiency),
		"nvlink_efficiency":     r.intoNumber(&c.NvlinkEfficiency),
		"all_reduce_efficiency": r.intoNumber(&c.AllReduceEfficiency),
		"network_efficiency":    r.intoNumber(&c.NetworkEfficiency),
		"kernel_latency":        r.intoText(&c.KernelLatency),
		"collective_latency":    r.intoText(&c.CollectiveLatency),
		"nvlink_latency":        r.intoText(&c.NvlinkLatency),
		"network_latency":       r.intoText(&c.NetworkLatency),
		"congestion":            r.intoNumber(&c.Congestion),
		"product_ramp":          r.intoText(&c.ProductRamp),
		"contention":            r.intoNumber(&c.Contention),
	})
}

func (r *specReader) framework(n *yaml.Node) {
	w := &distattrv1.Framework{}
	r.spec.Framework = w
	if n.Kind == yaml.ScalarNode {
		w.Name = n.Value
		return
	}
	r.fields(n, "framework", readers{
		"name":            r.intoText(&w.Name),
		"kernel_time":     r.intoText(&w.KernelTime),
		"collective_time": r.intoText(&w.CollectiveTime),
		"step_time":       r.intoText(&w.StepTime),
		"fusion":          r.intoBoolean(&w.Fusion),
		"attention_speed": r.intoNumber(&w.AttentionSpeed),
		"memory_speed":    r.intoNumber(&w.MemorySpeed),
		"gradient_copies": r.intoBoolean(&w.GradientCopies),
		"skew":            r.intoText(&w.Skew),
		"hiding":          r.intoNumber(&w.Hiding),
		"slack":           r.intoNumber(&w.Slack),
		"workspace":       r.intoText(&w.Workspace),
		"overlap":         func(n *yaml.Node) { w.Overlap = r.overlap(n) },
	})
}

func (r *specReader) overlap(n *yaml.Node) *distattrv1.Overlap {
	o := &distattrv1.Overlap{}
	r.fields(n, "overlap", readers{
		"gradients":   r.intoBoolean(&o.Gradients),
		"weights":     r.intoBoolean(&o.Weights),
		"activations": r.intoBoolean(&o.Activations),
		"sends":       r.intoBoolean(&o.Sends),
	})
	return o
}
