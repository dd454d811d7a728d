version: "2"
linters:
  default: standard
  enable: [errorlint, lll, misspell, revive, unconvert]
  settings:
    # A linter has one limit, so lll holds source to 120 columns and revive holds
    # tests to 140. A tab counts as 4 in both.
    lll:
      line-length: 120
      tab-width: 4
    revive:
      rules:
        - name: line-length-limit
          arguments: [140]
  exclusions:
    presets: [std-error-handling]
    rules:
      - path: _test\.go$
        linters: [lll]
      - path-except: _test\.go$
        linters: [revive]
formatters:
  enable: [gofmt]
