package cli

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"connectrpc.com/connect/v2"
	"github.com/klauspost/compress/zstd"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/internal/store"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// A vandal changes keys behind a server's back.
type vandal struct {
	served
	etcd *clientv3.Client
}

func newVandal(t *testing.T, flags ...string) vandal {
	s := startServe(t, append(flags, "--etcd-listen=127.0.0.1:0")...)
	etcd := must(store.Dial(t.Context(), store.Cluster{Endpoints: []string{strings.Fields(s.Etcdctl)[2]}}))
	t.Cleanup(func() { etcd.Close() })
	return vandal{s, etcd}
}

func (v vandal) get(key string) string {
	return string(must(v.etcd.Get(v.t.Context(), store.DefaultRoot+key)).Kvs[0].Value)
}

func (v vandal) put(key, value string) { must(v.etcd.Put(v.t.Context(), store.DefaultRoot+key, value)) }

func (v vandal) del(prefix string) {
	if must(v.etcd.Delete(v.t.Context(), store.DefaultRoot+prefix, clientv3.WithPrefix())).Deleted == 0 {
		v.t.Fatalf("no key starts with %s", prefix)
	}
}

func (v vandal) count(prefix string) int64 {
	return must(v.etcd.Get(v.t.Context(), store.DefaultRoot+prefix, clientv3.WithPrefix(), clientv3.WithCountOnly())).Count
}

func manifestKey(version int) string { return fmt.Sprintf("v1/versions/m/%010d", version) }

func (v vandal) manifest(version int) (m store.Manifest) {
	must(0, json.Unmarshal([]byte(v.get(manifestKey(version))), &m))
	return m
}

func (v vandal) tables(version int) string { return "v1/tables/m/" + v.manifest(version).Commit + "/" }

func (v vandal) planPiece(version int) string {
	return "blobs/" + v.manifest(version).Blobs[1].Digest + "/0000"
}

// push stores a version with a plan of its own. All share one graph, so that a
// backup holds it under the first program only.
func (v vandal) push(name, tensor string) {
	v.expect("push "+name+" --spec "+saveServeFile(v.t, "{mesh: tp=2, tensors: {"+tensor+": 'float32[8]'}}"), 0)
}

var printedCommand = regexp.MustCompile("`distattrd ([^`]*)`")

// Every way out that verify prints is tried on a store of its own.
func TestEveryRemedyWorks(t *testing.T) {
	for name, c := range map[string]struct {
		damage  func(v vandal)
		problem string
		// kept is how many of the three versions a repair keeps, and hidden says that ls cannot see the damage.
		kept   int
		hidden bool
	}{
		"head deleted": {damage: func(v vandal) { v.del("v1/heads/m") }, problem: "3 version(s) and no head", kept: 3},
		"head edited":  {damage: func(v vandal) { v.put("v1/heads/m", "{}") }, problem: "its head was changed", kept: 3},
		"old head put back": {damage: func(v vandal) {
			old := v.get("v1/heads/m")
			v.push("m", "m4")
			v.put("v1/heads/m", old)
		}, problem: "knows of none after 3", kept: 4},
		"old manifest deleted": {
			damage: func(v vandal) { v.del(manifestKey(2)) }, problem: "version 2: its manifest is missing", kept: 3,
		},
		"latest manifest deleted": {
			damage: func(v vandal) { v.del(manifestKey(3)) }, problem: "version 3: its manifest is missing", kept: 3,
		},
		"head and manifests deleted": {damage: func(v vandal) {
			v.del("v1/heads/m")
			v.del("v1/versions/m/")
		}, problem: "version 1: its manifest is missing", kept: 3},
		"manifest spoilt": {damage: func(v vandal) { v.put(manifestKey(2), "{") }, problem: "version 2: its manifest was changed", kept: 3},
		"manifest edited": {damage: func(v vandal) {
			v.put(manifestKey(2), strings.Replace(v.get(manifestKey(2)), v.manifest(2).Blobs[1].Digest, v.manifest(1).Blobs[1].Digest, 1))
		}, problem: "version 2: its manifest was changed", kept: 3},
		"manifest under another number": {
			damage:  func(v vandal) { v.put(manifestKey(2), v.get(manifestKey(1))) },
			problem: "version 2: its manifest was changed",
			kept:    3,
		},
		"manifest under another name": {damage: func(v vandal) {
			v.put(manifestKey(1), v.get("v1/versions/a/0000000001"))
		}, problem: "version 1: its manifest was changed", kept: 3},
		"manifest spoilt and its copy deleted": {damage: func(v vandal) {
			v.del(v.tables(3))
			v.put(manifestKey(3), "{")
		}, problem: "version 3: its manifest was changed", kept: 2},
		"manifest and its copy deleted": {damage: func(v vandal) {
			v.del(v.tables(3))
			v.del(manifestKey(3))
		}, problem: "version 3: its manifest is missing", kept: 2},
		"stray key":     {damage: func(v vandal) { v.put("v1/versions/m/note", "") }, problem: "is no version's", kept: 3},
		"piece deleted": {damage: func(v vandal) { v.del(v.planPiece(3)) }, problem: "version 3: the pieces under", kept: 2, hidden: true},
		"piece spoilt": {
			damage: func(v vandal) { v.put(v.planPiece(1), "junk") }, problem: "version 1: the pieces under", kept: 2, hidden: true,
		},
		"table deleted": {
			damage: func(v vandal) { v.del(v.tables(2) + "tensors/") }, problem: "version 2: the tables under", kept: 3, hidden: true,
		},
		"table edited": {
			damage: func(v vandal) { v.put(v.tables(2)+"plan/0000", "{}") }, problem: "version 2: the tables under", kept: 3, hidden: true,
		},
		"page added": {
			damage:  func(v vandal) { v.put(v.tables(3)+"tensors/0001", "{}") },
			problem: "version 3: the tables under",
			kept:    3,
			hidden:  true,
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			for way, ways := 0, 1; way < ways; way++ {
				v, file := newVandal(t), filepath.Join(t.TempDir(), "backup")
				for _, tensor := range []string{"a1", "m1", "m2", "m3", "z1"} {
					v.push(tensor[:1], tensor)
				}
				v.expect("verify", 0, "5 version(s) of 3 program(s); 0 damaged")
				v.expect("backup "+file, 0)
				c.damage(v)

				// The others carry on, and their collection does not hide the damage.
				v.push("z", "z2")
				v.expect("prune z --keep 1", 0, "dropped 1")
				v.expect("history a", 0, "1 active")
				v.expect("status a", 0, "0 of 2 ranks")
				v.expect("verify a", 0)
				v.expect("verify --json", 1, `"damaged":[{"name":"m","problems":[`)
				if listed := v.expect("ls", 0); strings.Contains(listed, c.problem) == c.hidden {
					t.Errorf("ls prints:\n%s", listed)
				}
				v.expect("backup "+file, 1, "m is damaged", "2 version(s) of 2 program(s) to "+file+".partial")
				v.expect("rm a", 0)
				v.expect("restore "+file+".partial", 1, "2 version(s) of 2 program(s)", "lacks what was damaged when it was made: m")

				_, remedy, _ := strings.Cut(v.expect("verify", 1, c.problem, "damaged: m"), "remedy:")
				alternatives := strings.Split(remedy, ", or ")
				ways = len(alternatives)
				for _, command := range printedCommand.FindAllStringSubmatch(alternatives[way], -1) {
					v.expect(strings.Replace(command[1], "FILE", file, 1), 0)
				}
				kept := 0
				if way == 0 {
					kept = c.kept
				} else if strings.Contains(alternatives[way], "restore") {
					kept = 3
				}
				v.expect("verify", 0, fmt.Sprintf("checked %d version(s)", 2+kept))
				v.expect("backup "+file, 0)
				v.push("m", "again")
				v.expect("verify", 0)
			}
		})
	}
}

// A newer release may have written it.
func TestAPlanThatDoesNotDecodeIsReportedAndKept(t *testing.T) {
	t.Parallel()
	v := newVandal(t)
	v.push("m", "m1")
	v.push("m", "m2")
	m, junk := v.manifest(2), []byte("no plan")
	m.Blobs[1] = store.BlobRef{Digest: fmt.Sprintf("%x", sha256.Sum256(junk)), Size: int64(len(junk))}
	v.put("blobs/"+m.Blobs[1].Digest+"/0000", string(must(zstd.NewWriter(nil)).EncodeAll(junk, nil)))
	v.put(manifestKey(2), string(must(json.Marshal(m))))
	v.put(v.tables(2)+"manifest", v.get(manifestKey(2)))
	v.expect("verify m", 1, "version 2: this release cannot decode its plan", "upgrade this server")
	v.expect("repair m --drop-damaged", 0, "version 2 is active")
	v.expect("backup "+filepath.Join(t.TempDir(), "backup"), 0, "2 version(s)")
	v.expect(strings.Replace(pushTiny, "tiny", "m --replace", 1), 0)
	v.expect("prune m --keep 1", 0)
	v.expect("verify m", 0)
	v.expect("verify other", 1, `no program "other"`)
}

func TestDroppingADamagedVersion(t *testing.T) {
	t.Parallel()
	v := newVandal(t)
	v.push("m", "m1")
	v.push("m", "m2")
	v.del(v.planPiece(2))
	v.expect("repair m --drop-damaged --active 2", 1, "no sound version 2")
	v.expect("repair m --drop-damaged", 0, "dropped version(s) [2]", "version 1 is active")
	v.push("m", "m3")
	v.expect("get m", 0, "m version 3")
}

func TestRepairMakesTheSameTablesAgain(t *testing.T) {
	t.Parallel()
	v := newVandal(t)
	v.expect(strings.Replace(pushTiny, "tiny", "m", 1), 0)
	before := v.get(manifestKey(1))
	v.del(v.tables(1) + "plan/")
	v.expect("repair m --drop-damaged", 0, "version 1 is active")
	v.expect("verify", 0)
	if after := v.get(manifestKey(1)); after != before {
		t.Errorf("the manifest was %s, and is %s", before, after)
	}
}

func TestUnreadableRecordsStopNoOtherProgram(t *testing.T) {
	t.Parallel()
	v := newVandal(t)
	for _, tensor := range []string{"a1", "a2", "m1", "m2"} {
		v.push(tensor[:1], tensor)
	}
	for _, key := range []string{
		"pins/x", "requests/x", "agents/live/m/x", "agents/reports/m/0000000000", "agents/jobs/m/0", "heads/no name", "versions/no name/1",
	} {
		v.put("v1/"+key, "{")
	}
	blobs := v.count("blobs/")
	v.expect("prune a --keep 1", 0, "dropped 1")
	if v.count("blobs/") >= blobs {
		t.Error("nothing was collected")
	}
	v.expect("status m", 0, "0 of 2 ranks")
	v.expect("backup "+filepath.Join(t.TempDir(), "backup"), 0, "2 program(s)")
	v.expect("prune m --keep 1", 1, "distattrd repair m")
	v.expect("verify", 1, "agent record", "run `distattrd repair m`")
	v.expect("repair m", 0)
	v.expect("verify", 0)
	v.expect("prune m --keep 1", 0, "dropped 1")
}

func TestRestorePassesOverADamagedProgram(t *testing.T) {
	t.Parallel()
	v, file := newVandal(t), filepath.Join(t.TempDir(), "backup")
	v.push("m", "w")
	v.push("z", "w")
	v.expect("backup "+file, 0)

	// The backup has z's blobs under m.
	target := newVandal(t)
	target.put("v1/heads/m", "{")
	target.expect("restore "+file, 1, "restored 1 program(s), but not 1", `program "m"`)
	target.expect("verify z", 0, "1 version(s)")
	target.expect("restore "+file+" --only y", 1, `the backup has no program "y"`)
}

func TestAClientThatDoesNotAskGetsNoPartialBackup(t *testing.T) {
	t.Parallel()
	v := newVandal(t)
	v.push("a", "a1")
	v.push("m", "m1")
	v.del(v.planPiece(1))
	c := must(client.New(v.URL, client.Options{}))
	defer c.Close()
	stream := must(c.Service().Backup(t.Context(), &distattrv1.BackupRequest{}))
	defer stream.Close()
	if msg, err := stream.Receive(); connect.CodeOf(err) != connect.CodeDataLoss {
		t.Errorf("got %d bytes and %v", len(msg.GetData()), err)
	}
	file := filepath.Join(t.TempDir(), "new")
	v.expect("backup --json "+file, 1, `"programs":1`, `"leftOut":[{"name":"m"`)
	v.expect("restore "+file, 1, "restored 1 version(s)", "lacks what was damaged when it was made: m")
	v.expect("restore "+file+" --only m", 1, "use an earlier one")
	v.expect("restore "+file+" --only a", 0)
}

func TestRestoreThatMeetsTheQuota(t *testing.T) {
	t.Parallel()
	source, file := newVandal(t), filepath.Join(t.TempDir(), "backup")
	source.push("a", "w")
	c := must(client.New(source.URL, client.Options{}))
	defer c.Close()
	noise := rand.NewChaCha8([32]byte{})
	for range 40 {
		p, data := &program.Program{}, make([]byte, 300<<10)
		must(noise.Read(data))
		p.AddOp("table").Set("data", data)
		must(c.Put(t.Context(), "m", client.Any, p, &plan.Spec{Mesh: "tp=2"}, nil))
	}
	source.expect("backup "+file, 0)

	v := newVandal(t, "--etcd-quota=4MiB")
	v.expect("restore "+file, 1, "stopped after 1 program(s)", "etcd is full")
	if left := v.count("v1/versions/m/") + v.count("v1/tables/m/") + v.count("v1/restores/"); left > 0 || v.count("blobs/") > 4 {
		t.Errorf("%d keys and %d of blobs are left", left, v.count("blobs/"))
	}
	v.expect("verify", 0, "1 program(s)")
	v.expect("backup "+filepath.Join(t.TempDir(), "after"), 0)
	v.push("m", "w")
}
