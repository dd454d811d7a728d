// Package units reads and writes sizes, rates and times.
package units

import (
	"fmt"
	"math/big"
	"regexp"
	"strings"
)

var quantity = regexp.MustCompile(`^([0-9][0-9_]{0,30}(?:\.[0-9]{1,20})?(?:[eE]\+?[0-9]{1,2})?)[\s\x{a0}]*([A-Za-z]*)$`)

// ParseBytes reads a size such as "80GiB", "1.5 GB" or "1024". GB is 10^9 and
// GiB 2^30; a bare "G" could be either, and is refused.
func ParseBytes(text string) (int64, error) {
	m := quantity.FindStringSubmatch(strings.TrimSpace(text))
	if m == nil {
		return 0, fmt.Errorf("%q is no size; write a number and a unit, as in 80GiB", text)
	}
	scale := int64(1)
	if unit := strings.ToLower(m[2]); unit != "" && unit != "b" && unit != "bytes" {
		power := strings.IndexByte("kmgtp", unit[0]) + 1
		base := map[string]int64{"b": 1000, "ib": 1024, "i": 1024}[unit[1:]]
		if power == 0 || base == 0 {
			return 0, fmt.Errorf("%q has no clear unit; use B, KiB, MiB, GiB or TiB (powers of 1024) "+
				"or kB, MB, GB or TB (powers of 1000)", text)
		}
		for range power {
			scale *= base
		}
	}
	n, _ := new(big.Rat).SetString(strings.ReplaceAll(m[1], "_", ""))
	n.Mul(n, big.NewRat(scale, 1))
	whole := new(big.Int).Quo(n.Num(), n.Denom())
	if whole.BitLen() > 60 {
		return 0, fmt.Errorf("%q overflows the limit of 2^60 bytes", text)
	}
	return whole.Int64(), nil
}

// ParseRate reads bytes per second from "450GB/s", or from bits as in
// "400Gb/s" and "400Gbps".
func ParseRate(text string) (float64, error) {
	size := strings.TrimSuffix(strings.TrimSuffix(strings.TrimSpace(text), "/s"), "ps")
	if prefix, inBits := strings.CutSuffix(strings.ToLower(size), "bit"); inBits {
		size = prefix + "b"
	}
	n, err := ParseBytes(size)
	if err != nil || n == 0 {
		return 0, fmt.Errorf("%q is no rate; write one above 0, as in 450GB/s or 400Gbit/s", text)
	}
	if strings.HasSuffix(size, "b") {
		return float64(n) / 8, nil
	}
	return float64(n), nil
}

// Bytes writes a size for people, in powers of 1024.
func Bytes(n int64) string {
	if n < 1024 {
		return fmt.Sprintf("%d B", n)
	}
	value, unit := float64(n)/1024, 0
	for ; value >= 1024; unit++ {
		value /= 1024
	}
	digits := strings.TrimSuffix(strings.TrimRight(fmt.Sprintf("%.2f", value), "0"), ".")
	return digits + " " + "KMGTPE"[unit:unit+1] + "iB"
}
