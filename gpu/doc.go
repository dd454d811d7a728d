// Package gpu manages device memory. Its back ends are package cuda, for
// NVIDIA GPUs, and package host, which simulates devices in Linux host memory.
//
// A [Manager] is the way in. It draws on one [Device], counts every byte in a
// [Ledger] before asking for it, and hands out:
//
//   - a [Region], zeroed memory that never moves and that another process can map;
//   - a [Job], which holds a graph region and a variable region to a [Budget]
//     and gives named variables their addresses;
//   - a [Pool] for short-lived blocks, which grows, compacts and shrinks;
//   - a [Step], which carves blocks or regions into scopes of adjacent fields;
//   - [Pinned] host buffers, for copies on a [Stream].
//
// Everything is safe for concurrent use. A call that fails to get memory leaves
// the ledger and the pool as they were. A call that fails to give memory back
// keeps the rest counted, and may be repeated.
//
// # What the agent uses
//
// The distattrd agent places tensors at offsets that a plan has already chosen.
// It needs only the ledger, regions and their shares, [Job.Place], pinned
// buffers and streams.
//
// # A library for frameworks
//
// No distattrd command uses the rest. It is for a framework or runtime that
// allocates while it runs. Each part has an example that needs no GPU:
//
//   - [Pool] caches blocks, and [Pool.Compact] and [Pool.AllocBatch] defragment it;
//   - [Step] and [LayOutFields] put several tensors in one buffer for a collective;
//   - [Job.Assign] and [Job.Translate] give addresses to variables that no plan has placed;
//   - [Manager.ReserveRDMA] sets memory aside for a network adapter;
//   - [DefaultBudget] and [ParseBudget] size a job that has no plan;
//   - [Ledger.Reserve] counts memory that came from another allocator.
package gpu
