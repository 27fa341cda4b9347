# The agent beside one service. The two share a pid namespace and nothing else.
services:
  app:
    image: app

  tracer:
    image: tracer
    # The agent exits with the app's first process, and is restarted after the app.
    pid: service:app
    restart: unless-stopped
    depends_on:
      app:
        condition: service_started
        restart: true
    command: [agent, --all]
    environment:
      TRACER_LISTEN: 0.0.0.0:9470
      TRACER_TOKEN_FILE: /run/secrets/tracer-token
      TRACER_DIR: /recordings
    ports: ["127.0.0.1:9470:9470"]
    secrets: [tracer-token]
    volumes: ["recordings:/recordings"]
    cap_drop: [ALL]
    cap_add: [SYS_ADMIN, SYS_PTRACE, DAC_OVERRIDE]
    security_opt: ["no-new-privileges:true"]
    read_only: true
    mem_limit: 256m

secrets:
  tracer-token:
    file: ./token

volumes:
  recordings:
