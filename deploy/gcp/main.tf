# The network and accounts of a gce pool. Run the server in this network, as the service account
# tidelane-server and with the network tag tidelane.

terraform {
  required_providers {
    google = { source = "hashicorp/google", version = ">= 7.0" }
  }
}

variable "project" {
  type = string
}

variable "region" {
  type    = string
  default = "us-central1"
}

variable "rdma_zone" {
  description = "Add the networks of A3 Ultra and A4 machines in this zone, such as us-central1-b"
  type        = string
  default     = null
}

provider "google" {
  project = var.project
  region  = var.region
}

locals {
  rdma = var.rdma_zone != null
  # Each gVNIC interface of an instance must be in a network of its own.
  ranges = merge({ tidelane = "10.42.0.0/16" }, local.rdma ? { tidelane-second = "10.43.0.0/16" } : {})
}

resource "google_compute_network" "fleet" {
  for_each                = local.ranges
  name                    = each.key
  auto_create_subnetworks = false
  mtu                     = 8896
}

resource "google_compute_subnetwork" "fleet" {
  for_each                 = local.ranges
  name                     = each.key
  network                  = google_compute_network.fleet[each.key].id
  ip_cidr_range            = each.value
  private_ip_google_access = true
}

resource "google_compute_firewall" "fleet" {
  for_each    = local.ranges
  name        = each.key
  description = "Gangs, agents and gateways among themselves"
  network     = google_compute_network.fleet[each.key].id
  source_tags = ["tidelane"]
  target_tags = ["tidelane"]

  allow {
    protocol = "all"
  }
}

resource "google_compute_router" "out" {
  name    = "tidelane"
  network = google_compute_network.fleet["tidelane"].id
}

resource "google_compute_router_nat" "out" {
  name                               = "tidelane"
  router                             = google_compute_router.out.name
  nat_ip_allocate_option             = "AUTO_ONLY"
  source_subnetwork_ip_ranges_to_nat = "ALL_SUBNETWORKS_ALL_IP_RANGES"
}

resource "google_compute_network" "rdma" {
  count                   = local.rdma ? 1 : 0
  name                    = "tidelane-rdma"
  auto_create_subnetworks = false
  mtu                     = 8896
  network_profile         = "projects/${var.project}/global/networkProfiles/${var.rdma_zone}-vpc-roce"
}

resource "google_compute_subnetwork" "rdma" {
  count         = local.rdma ? 8 : 0
  name          = "tidelane-rdma-${count.index}"
  network       = google_compute_network.rdma[0].id
  ip_cidr_range = cidrsubnet("10.44.0.0/16", 3, count.index)
}

# A node needs no rights of its own, and every job on it has those that you add.
resource "google_service_account" "account" {
  for_each   = toset(["server", "node"])
  account_id = "tidelane-${each.key}"
}

resource "google_project_iam_custom_role" "server" {
  role_id = "tidelanePools"
  title   = "Tidelane pools"
  permissions = [
    "compute.disks.create",
    "compute.disks.setLabels",
    "compute.futureReservations.get",
    "compute.images.useReadOnly",
    "compute.instanceTemplates.get",
    "compute.instanceTemplates.useReadOnly",
    "compute.instances.create",
    "compute.instances.delete",
    "compute.instances.list",
    "compute.instances.setLabels",
    "compute.instances.setMetadata",
    "compute.instances.setServiceAccount",
    "compute.instances.setTags",
    "compute.machineTypes.get",
    "compute.regions.get",
    "compute.reservations.get",
    "compute.resourcePolicies.use",
    "compute.subnetworks.use",
    "compute.subnetworks.useExternalIp",
    "compute.zoneOperations.get",
  ]
}

resource "google_project_iam_member" "server" {
  project = var.project
  role    = google_project_iam_custom_role.server.id
  member  = google_service_account.account["server"].member
}

resource "google_service_account_iam_member" "server_starts_nodes" {
  service_account_id = google_service_account.account["node"].name
  role               = "roles/iam.serviceAccountUser"
  member             = google_service_account.account["server"].member
}

output "pool_fields" {
  value = yamlencode({
    project         = var.project
    region          = var.region
    zones           = compact([var.rdma_zone])
    subnet          = google_compute_subnetwork.fleet["tidelane"].name
    gvnic_subnets   = [for name, subnet in google_compute_subnetwork.fleet : subnet.name if name != "tidelane"]
    rdma_subnets    = google_compute_subnetwork.rdma[*].name
    network_tags    = ["tidelane"]
    service_account = google_service_account.account["node"].email
  })
}
