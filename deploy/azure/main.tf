# The resource group, network and role of an azure pool. Run the server in this network, or in one
# that is peered with it, with the identity tidelane-server.

terraform {
  required_providers {
    azurerm = { source = "hashicorp/azurerm", version = "~> 4.0" }
  }
}

variable "subscription" {
  type = string
}

variable "region" {
  type    = string
  default = "eastus"
}

provider "azurerm" {
  subscription_id = var.subscription
  features {}
}

# The server can delete any machine in this group, so keep the server's own machine out of it.
resource "azurerm_resource_group" "nodes" {
  name     = "tidelane-nodes"
  location = var.region
}

locals {
  group = azurerm_resource_group.nodes.name
}

resource "azurerm_virtual_network" "fleet" {
  name                = "tidelane"
  resource_group_name = local.group
  location            = var.region
  address_space       = ["10.43.0.0/16"]
}

resource "azurerm_subnet" "nodes" {
  name                 = "nodes"
  resource_group_name  = local.group
  virtual_network_name = azurerm_virtual_network.fleet.name
  address_prefixes     = ["10.43.0.0/20"]
}

# Nodes have no public address. This is their way out, and nothing is let in.
resource "azurerm_public_ip" "out" {
  name                = "tidelane-out"
  resource_group_name = local.group
  location            = var.region
  allocation_method   = "Static"
  sku                 = "Standard"
}

resource "azurerm_nat_gateway" "out" {
  name                = "tidelane-out"
  resource_group_name = local.group
  location            = var.region
}

resource "azurerm_nat_gateway_public_ip_association" "out" {
  nat_gateway_id       = azurerm_nat_gateway.out.id
  public_ip_address_id = azurerm_public_ip.out.id
}

resource "azurerm_subnet_nat_gateway_association" "out" {
  subnet_id      = azurerm_subnet.nodes.id
  nat_gateway_id = azurerm_nat_gateway.out.id
}

# Machines reach each other over InfiniBand only within one scale set. This one starts empty.
resource "azurerm_orchestrated_virtual_machine_scale_set" "training" {
  name                        = "tidelane-training"
  resource_group_name         = local.group
  location                    = var.region
  platform_fault_domain_count = 1
}

resource "azurerm_user_assigned_identity" "server" {
  name                = "tidelane-server"
  resource_group_name = local.group
  location            = var.region
}

resource "azurerm_role_definition" "pools" {
  name  = "tidelane-pools"
  scope = azurerm_resource_group.nodes.id

  permissions {
    actions = [
      "Microsoft.Compute/capacityReservationGroups/capacityReservations/read",
      "Microsoft.Compute/capacityReservationGroups/deploy/action",
      "Microsoft.Compute/disks/delete",
      "Microsoft.Compute/disks/read",
      "Microsoft.Compute/disks/write",
      "Microsoft.Compute/proximityPlacementGroups/write",
      "Microsoft.Compute/virtualMachineScaleSets/write",
      "Microsoft.Compute/virtualMachines/delete",
      "Microsoft.Compute/virtualMachines/instanceView/read",
      "Microsoft.Compute/virtualMachines/read",
      "Microsoft.Compute/virtualMachines/write",
      "Microsoft.Network/networkInterfaces/delete",
      "Microsoft.Network/networkInterfaces/join/action",
      "Microsoft.Network/networkInterfaces/read",
      "Microsoft.Network/networkInterfaces/write",
      "Microsoft.Network/virtualNetworks/subnets/join/action",
    ]
  }
}

# Sizes and long operations belong to the subscription, not to a group.
resource "azurerm_role_definition" "sizes" {
  name  = "tidelane-sizes"
  scope = "/subscriptions/${var.subscription}"

  permissions {
    actions = ["Microsoft.Compute/locations/operations/read", "Microsoft.Compute/skus/read"]
  }
}

resource "azurerm_role_assignment" "server" {
  for_each           = { pools = azurerm_role_definition.pools, sizes = azurerm_role_definition.sizes }
  scope              = each.value.scope
  role_definition_id = each.value.role_definition_resource_id
  principal_id       = azurerm_user_assigned_identity.server.principal_id
  principal_type     = "ServicePrincipal"
}

output "azure_client_id" {
  description = "For AZURE_CLIENT_ID on the server"
  value       = azurerm_user_assigned_identity.server.client_id
}

output "pool_fields" {
  description = "Leave scale_set out of a pool that has zones"
  value = yamlencode({
    subscription   = var.subscription
    resource_group = local.group
    region         = var.region
    subnet         = azurerm_subnet.nodes.id
    scale_set      = azurerm_orchestrated_virtual_machine_scale_set.training.name
  })
}
