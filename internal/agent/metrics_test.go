package agent_test

import (
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/distattr/distattrd/client"
)

func TestMetrics(t *testing.T) { eachDevice(t, testMetrics) }

func testMetrics(n *node) {
	n.Metrics, n.MemoryLimit = must(net.Listen("tcp", "127.0.0.1:0")), 8<<20
	expect := func(lines ...string) {
		n.Helper()
		answer := must(http.Get("http://" + n.Metrics.Addr().String() + "/metrics"))
		defer answer.Body.Close()
		text := string(must(io.ReadAll(answer.Body)))
		for _, line := range lines {
			if !strings.Contains(text, "\ndistattr_agent_"+line+"\n") {
				n.Errorf("no %s in:\n%s", line, text)
			}
		}
	}
	n.push("[_, _]", 3<<20)
	n.start()
	n.expect(1, "ready", "")
	n.attach(client.AttachOptions{})
	expect(`state{state="ready"} 1`, `state{state="failed"} 0`, "version 1", "wanted_version 1", "workers 1",
		`memory_bytes{device="1"} 4.194304e+06`, `memory_limit_bytes{device="0"} 8.388608e+06`)

	n.push("[_, _]", 9<<20)
	n.expect(2, "failed", "")
	expect(`state{state="ready"} 0`, "version 1", "wanted_version 2")
}
