from mpd.cli import main

raise SystemExit(main())
