apiVersion: v2
name: histvault
description: A searchable archive for Temporal workflow histories
type: application
version: 0.1.0
appVersion: 0.1.0
