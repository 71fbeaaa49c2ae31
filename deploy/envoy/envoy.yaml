# Envoy in front of "tidelane gateway --picker-port 9002". See docs/routing.md.
static_resources:
  listeners:
    - address:
        socket_address: {address: 127.0.0.1, port_value: 8080}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: tidelane
                use_remote_address: true
                # Longer than any service's queue_timeout and request_timeout.
                stream_idle_timeout: 900s
                route_config:
                  virtual_hosts:
                    - name: tidelane
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          route: {cluster: nodes, timeout: 0s}
                http_filters:
                  - name: envoy.filters.http.ext_proc
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service:
                        envoy_grpc: {cluster_name: picker}
                      # Without the picker, nothing may pass: it checks keys and names the node.
                      failure_mode_allow: false
                      message_timeout: 900s
                      metadata_options:
                        receiving_namespaces: {untyped: [envoy.lb]}
                      processing_mode:
                        request_header_mode: SEND
                        request_body_mode: FULL_DUPLEX_STREAMED
                        request_trailer_mode: SEND
                        response_header_mode: SEND
                        response_body_mode: FULL_DUPLEX_STREAMED
                        response_trailer_mode: SEND
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
    - name: nodes
      type: ORIGINAL_DST
      lb_policy: CLUSTER_PROVIDED
      connect_timeout: 1s
      # From the picker's metadata, which no caller can set, and not from its header.
      original_dst_lb_config:
        metadata_key: {key: envoy.lb, path: [{key: x-gateway-destination-endpoint}]}
      circuit_breakers: &generous
        thresholds: [{max_connections: 50000, max_pending_requests: 50000, max_requests: 50000}]
    - name: picker
      connect_timeout: 1s
      circuit_breakers: *generous
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}
      load_assignment:
        cluster_name: picker
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: 127.0.0.1, port_value: 9002}
