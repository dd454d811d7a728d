package search

import distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"

func (s *searcher) settings(t *trial) []*distattrv1.FrameworkSettings { return nil }
