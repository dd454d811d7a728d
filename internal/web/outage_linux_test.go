package web_test

import (
	"context"
	"encoding/json"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/internal/cli"
)

// serveVariable has the folder of a server, if the test binary is to be one.
const serveVariable = "WEB_TEST_SERVE"

func TestMain(m *testing.M) {
	if folder := os.Getenv(serveVariable); folder != "" {
		args := []string{"serve", "--json", "--log-level", "error", "--listen", "127.0.0.1:0", "--etcd-listen", "", "--data-dir", folder}
		os.Exit(cli.Run(context.Background(), args, os.Stdout, os.Stderr))
	}
	m.Run()
}

// serveInAProcess returns a server that can be paused and killed, with the programs "first" and "second".
func serveInAProcess(t *testing.T) (url string, process *os.Process) {
	t.Helper()
	command := exec.Command(os.Args[0])
	command.Env = append(os.Environ(), serveVariable+"="+t.TempDir())
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	output, err := command.StdoutPipe()
	check(t, err)
	check(t, command.Start())
	t.Cleanup(func() {
		_ = command.Process.Kill()
		_ = command.Wait()
	})
	var ready struct{ URL string }
	check(t, json.NewDecoder(output).Decode(&ready))
	c, err := client.New(ready.URL, client.Options{})
	check(t, err)
	defer c.Close()
	pushVersions(t, c, "first", 2)
	pushVersions(t, c, "second", 3)
	return ready.URL, command.Process
}

func TestAPausedServer(t *testing.T) {
	url, process := serveInAProcess(t)
	b := newTab(t)
	b.do(chromedp.Navigate(url + "/#name=first"))
	b.sees("[role=status]", "live")
	b.sees(".figure", "tp=2")

	check(t, process.Signal(syscall.SIGSTOP))
	b.sees("[role=status]", "out of touch since ")
	// The time is that of the last answer, which came at least three seconds before the page gave up.
	b.until(`[...Array(60).keys()].some((s) => document.querySelector("[role=status]").textContent` +
		`.includes("since " + new Date(Date.now() - 3000 - 1000 * s).toLocaleTimeString()))`)
	b.sees(".figure", "tp=2")
	b.shoot("paused")

	b.choose("#program", "second")
	b.is(`document.querySelectorAll(".figure").length`, "0")
	b.sees("main .bad", `"second" cannot be shown: the server does not answer`)

	check(t, process.Signal(syscall.SIGCONT))
	b.sees("[role=status]", "live")
	b.sees(".figure", "tp=3")
}

func TestWhatWasLostIsAskedForAgain(t *testing.T) {
	url, c := serveOpenly(t)
	push(t, c, "m", pipelined(t))
	b := newTab(t)
	b.do(chromedp.Navigate(url + "/#name=m"))
	b.painted()
	b.text(`[window.realFetch, window.fetch] = [fetch, () => Promise.reject(new TypeError("offline"))]`)
	b.click("#tab-Time")
	b.sees(".bad", "Cannot show the timeline: the server does not answer")
	b.text(`window.fetch = realFetch`)
	b.sees(".listing", "rank 0 of mesh")
}

func TestAStoppedServer(t *testing.T) {
	url, process := serveInAProcess(t)
	b := newTab(t)
	b.do(chromedp.Navigate(url + "/#name=first"))
	b.sees(".figure", "tp=2")

	check(t, process.Kill())
	b.sees("[role=status]", "out of touch since ")
	// What the page already has can still be read.
	b.click("#tab-Memory")
	b.text("history.back()")
	b.sees(".detail h2", "w")

	for _, choice := range [][3]string{{"#version", "1", "first"}, {"#program", "second", "second"}} {
		b.choose(choice[0], choice[1])
		b.sees("main .bad", `"`+choice[2]+`" cannot be shown: the server does not answer`)
		b.is(`document.querySelectorAll(".figure").length`, "0")
	}
	b.is(`document.querySelector("#version").hidden`, "true")
	b.shoot("stopped")
}
