# docker build -t temporal-with-histvault ops/hook
FROM golang:1.26 AS build
WORKDIR /source
COPY go.mod go.sum ./
RUN go mod download
COPY *.go ./
RUN CGO_ENABLED=0 go build -trimpath -o /temporal-server .

FROM alpine:3
RUN apk add --no-cache ca-certificates tzdata && adduser -D -u 1000 temporal
COPY --from=build /temporal-server /usr/local/bin/temporal-server
USER 1000
ENTRYPOINT ["temporal-server"]
